//go:build !linux

package jailfs

import "os"

// hasFailedWriteback reports no failure, since this system cannot tell without a sync of every file.
func hasFailedWriteback(*os.File) bool { return false }

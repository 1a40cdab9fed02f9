//go:build !linux

package jailfs

import "os"

// hasFailedWriteback cannot ask this system without a sync of every file.
func hasFailedWriteback(*os.File) bool { return false }

//go:build !linux && !darwin

package workspace

import "io/fs"

// Here no time is trusted, so each capture reads every file.
func changeOf(fs.FileInfo) (nanoseconds int64, inode uint64) { return 0, 0 }

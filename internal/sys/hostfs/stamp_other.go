//go:build !linux && !darwin

package hostfs

import "io/fs"

// Here no time is trusted, so every file is read each time.
func changeOf(fs.FileInfo) (nanoseconds int64, inode uint64) { return 0, 0 }

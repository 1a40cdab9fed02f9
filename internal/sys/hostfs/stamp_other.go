//go:build !linux && !darwin

package hostfs

import "io/fs"

// changeOf returns zeros, since this system has no change time to trust. Callers then read every file each time.
func changeOf(fs.FileInfo) (nanoseconds int64, inode uint64) { return 0, 0 }

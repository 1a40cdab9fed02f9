//go:build !unix

package fileops

import "io/fs"

// NonBlock is not needed where there are no FIFOs.
const NonBlock = 0

// Owner returns the ids that own a file.
func Owner(fs.FileInfo) (uid, gid int) { return 0, 0 }

// SharedInode identifies a file that has more than one name.
func SharedInode(fs.FileInfo) (id [2]uint64, shared bool) { return id, false }

// Allocated returns the bytes that a file takes on its disk.
func Allocated(info fs.FileInfo) int64 { return info.Size() }

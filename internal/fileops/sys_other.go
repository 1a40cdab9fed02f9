//go:build !unix

package fileops

import "io/fs"

const nonblock = 0

func owner(fs.FileInfo) (uid, gid int) { return 0, 0 }

func sharedInode(fs.FileInfo) (id [2]uint64, shared bool) { return id, false }

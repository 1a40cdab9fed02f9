//go:build !linux

package tree

import (
	"io/fs"
	"os"
)

// No engine on this system reads owner marks, so none is written or read.

func markOwner(*os.File, Owner) error           { return nil }
func markOwnerAt(*os.Root, string, Owner) error { return nil }
func markedOwnerOf(fs.FileInfo) (Owner, bool)   { return Owner{}, false }

//go:build !linux

package tree

import (
	"io/fs"
	"os"

	"github.com/sandbox/sandbox/internal/store/ownermark"
)

// No engine on this system reads owner marks, so none is written or read.

func markOwner(*os.File, ownermark.Owner) error           { return nil }
func markOwnerAt(*os.Root, string, ownermark.Owner) error { return nil }
func markedOwnerOf(fs.FileInfo) (ownermark.Owner, bool)   { return ownermark.Owner{}, false }

//go:build !linux

package workspace

import "os"

// renameNoReplace is a plain rename on this system, so only the caller's check keeps it from replacing a file.
func renameNoReplace(root *os.Root, from, to string) error { return root.Rename(from, to) }

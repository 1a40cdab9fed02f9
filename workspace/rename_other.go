//go:build !linux

package workspace

import "os"

// Here only the check before it keeps a rename from replacing a file.
func renameToFree(root *os.Root, from, to string) error { return root.Rename(from, to) }

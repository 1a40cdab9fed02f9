package tree

import (
	"context"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// copiedMarks is on the top of a layer whose marks [TrustMarks] has copied.
const copiedMarks = "trusted.sandbox.marks"

// TrustMarks prepares a layer to lie under a [TrustedOverlay], which does not read [OpaqueMark]. It
// gives each directory that has that mark the trusted one too. Only the first call reads the layer.
func TrustMarks(ctx context.Context, layer string) error {
	if _, err := unix.Getxattr(layer, copiedMarks, nil); err == nil {
		return nil
	}
	top, err := os.OpenRoot(layer)
	if err != nil {
		return err
	}
	defer top.Close()
	err = (&survey{top: "."}).scan(ctx, top, ".", func(dir *os.Root, entry fs.DirEntry, path string) error {
		if !entry.IsDir() {
			return nil
		}
		return At(path, trustMark(dir, entry.Name()))
	})
	if err != nil {
		return err
	}
	return unix.Setxattr(layer, copiedMarks, []byte("y"), 0)
}

func trustMark(parent *os.Root, name string) error {
	dir, err := parent.Open(name)
	if err != nil {
		return err
	}
	defer dir.Close()
	marks, err := readXattrs(dir, func(attribute string) bool { return attribute == OpaqueMark })
	if err != nil || string(marks[OpaqueMark]) != "y" {
		return err
	}
	if err := setXattr(dir, trustedOpaqueMark, []byte("y")); err != nil {
		return err
	}
	return dir.Sync() // before copiedMarks can reach the disk
}

package tree

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// coverSuffix makes the name of a layer's cover from the layer's own.
const coverSuffix = ".cover"

// TrustMarks prepares a layer to lie under a [TrustedOverlay], which does not read [OpaqueMark]. It
// gives each directory that has that mark the trusted one too. Only the first call reads the layer.
//
// Such an overlay would show OpaqueMark as an ordinary attribute, and other engines still need it. So
// TrustMarks returns a cover, which is to lie directly over the layer and has those directories without
// it. It also has each directory that holds a whiteout, which does the work of originMark and hides that too.
// The cover is beside the layer, and its name is "" if it needs no directory.
func TrustMarks(ctx context.Context, layer string) (cover string, _ error) {
	cover = layer + coverSuffix
	if _, err := os.Stat(cover); errors.Is(err, fs.ErrNotExist) {
		if err := makeCover(ctx, layer, cover); err != nil {
			return "", err
		}
	}
	names, err := os.ReadDir(cover)
	if err != nil || len(names) == 0 {
		return "", err
	}
	return cover, nil
}

func makeCover(ctx context.Context, layer, cover string) error {
	top, err := os.OpenRoot(layer)
	if err != nil {
		return err
	}
	defer top.Close()
	draft, err := os.MkdirTemp(filepath.Dir(cover), filepath.Base(cover))
	if err != nil {
		return err
	}
	defer os.RemoveAll(draft)
	hasMarks := false
	err = Extract(draft, ExtractOptions{Privileged: true}, func(w provider.TreeWriter) error {
		written := map[string]bool{}
		return (&survey{top: "."}).scan(ctx, top, ".", func(dir *os.Root, entry fs.DirEntry, name string) error {
			if entry.Type()&fs.ModeCharDevice != 0 { // a layer has no devices but whiteouts
				hasMarks = true
				return writeDirs(top, path.Dir(name), written, w)
			}
			if !entry.IsDir() {
				return nil
			}
			isMarked, err := trustMark(dir, entry.Name())
			if err != nil || !isMarked {
				return At(name, err)
			}
			hasMarks = true
			return writeDirs(top, name, written, w)
		})
	})
	if err != nil {
		return err
	}
	if hasMarks { // a cover that outlasts a power cut says that all the marks did too
		if err := syncFilesystem(top); err != nil {
			return err
		}
	}
	err = unix.Renameat2(unix.AT_FDCWD, draft, unix.AT_FDCWD, cover, unix.RENAME_NOREPLACE)
	if errors.Is(err, unix.EEXIST) {
		return nil // another supervisor was first
	}
	return err
}

func syncFilesystem(dir *os.Root) error { return inDir(dir, unix.Syncfs) }

func trustMark(parent *os.Root, name string) (isMarked bool, _ error) {
	dir, err := parent.Open(name)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	marks, err := readXattrs(dir, func(attribute string) bool { return attribute == OpaqueMark })
	if err != nil || string(marks[OpaqueMark]) != "y" {
		return false, err
	}
	return true, setXattr(dir, trustedOpaqueMark, []byte("y"))
}

// writeDirs writes a directory of top, after those of its parents that are not yet written.
func writeDirs(top *os.Root, name string, written map[string]bool, w provider.TreeWriter) error {
	if written[name] {
		return nil
	}
	written[name] = true
	if err := writeDirs(top, path.Dir(name), written, w); err != nil {
		return err
	}
	dir, err := top.Open(name)
	if err != nil {
		return err
	}
	defer dir.Close()
	e, _, err := new(Walker).describe(name, dir)
	if err != nil {
		return err
	}
	return w.Entry(e)
}

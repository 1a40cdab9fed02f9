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

// coverSuffix, added to a layer's path, gives the path of the layer's cover. See [TrustMarks].
const coverSuffix = ".cover"

// TrustMarks prepares layer to be a lower layer of a [TrustedOverlay], which does not read [OpaqueMark]. Each
// directory with that mark gets the trusted mark too. Only the first call reads the layer.
//
// Such an overlay would show OpaqueMark to the guest as an ordinary attribute, but other engines still need the mark.
// So TrustMarks returns a cover: a further layer, to be mounted directly over layer, that has the same directories
// without OpaqueMark. The cover also has each directory that holds a whiteout, which both hides originMark and makes
// that mark unnecessary. The result is "" if the cover would be empty.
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

// makeCover adds the trusted marks to layer, and makes the directory cover atomically.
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
			if entry.Type()&fs.ModeCharDevice != 0 { // a layer's only devices are whiteouts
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
	if hasMarks { // the marks must be durable before the cover appears, since the cover says that they are set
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

// trustMark gives the directory name the trusted opaque mark if it has OpaqueMark, and reports whether it has.
func trustMark(parent *os.Root, name string) (isMarked bool, _ error) {
	dir, err := parent.Open(name)
	if err != nil {
		return false, err
	}
	defer dir.Close()
	marks, err := ReadXattrs(dir, func(attribute string) bool { return attribute == OpaqueMark })
	if err != nil || string(marks[OpaqueMark]) != "y" {
		return false, err
	}
	return true, setXattr(dir, trustedOpaqueMark, []byte("y"))
}

// writeDirs writes the entry of the directory name under top to w, after those of its parents. It skips the
// directories in written.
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

package build

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// files are what an instruction can read: the context, or an image. Names are relative and clean, and have no symbolic
// link before their last element. Use resolve to get such a name.
type files interface {
	lstat(name string) (file, error)
	// list returns sorted names, for some of which lstat may give [fs.ErrNotExist].
	list(dir string) ([]string, error)
	open(name string) (*os.File, error)
}

// A file is what lstat finds. Its Path is not set.
type file struct {
	provider.Entry
	// info is nil for a file that is only planned.
	info fs.FileInfo
}

// newDir returns a directory as one is made that no instruction describes.
func newDir() file { return file{Entry: provider.Entry{Mode: fs.ModeDir | 0o755, ModTime: time.Now()}} }

func (f file) isLink() bool { return f.Mode.Type() == fs.ModeSymlink }

// noFiles are the files of an image that has no layer.
type noFiles struct{}

func (noFiles) list(string) ([]string, error) { return nil, nil }
func (noFiles) open(string) (*os.File, error) { return nil, fs.ErrNotExist }

func (noFiles) lstat(name string) (file, error) {
	if name == "." {
		return newDir(), nil
	}
	return file{}, fs.ErrNotExist
}

// relative returns a name as files take it. ".." leads no higher than the top.
func relative(name string) string { return path.Join(".", path.Join("/", name)) }

// maxName and maxDepth bound a path, as an engine does those of an image.
const maxName, maxDepth = 4096, 128

func checkName(name string) error {
	if len(name) > maxName || strings.Count(name, "/") > maxDepth {
		const format = "%w: %.100q is longer than %d bytes, or more than %d directories deep"
		return fmt.Errorf(format, sandbox.ErrLimit, name, maxName, maxDepth)
	}
	return nil
}

// resolve follows every symbolic link in a name, as if the top of in were the root, so that no link leads out. The end
// of the name need not exist.
func resolve(in files, name string) (string, error) { return resolveBelow(in, ".", name) }

// resolveBelow is resolve with the directory top, which has been resolved, as the root.
func resolveBelow(in files, top, name string) (string, error) {
	if err := checkName(name); err != nil {
		return "", err
	}
	const maxLinks = 40
	resolved, links := ".", 0
	for pending := strings.Split(name, "/"); len(pending) > 0; {
		next := relative(resolved + "/" + pending[0])
		if err := checkName(next); err != nil {
			return "", err
		}
		pending = pending[1:]
		found, err := in.lstat(path.Join(top, next))
		if err != nil && !isAbsent(err) {
			return "", err
		}
		if err != nil || !found.isLink() {
			resolved = next
			continue
		}
		if links++; links > maxLinks {
			return "", fmt.Errorf("%w: %.200q has too many levels of symbolic links", sandbox.ErrInvalid, name)
		}
		if path.IsAbs(found.Target) {
			resolved = "."
		}
		pending = append(strings.Split(found.Target, "/"), pending...)
	}
	return path.Join(top, resolved), nil
}

func isAbsent(err error) bool {
	return errors.Is(err, fs.ErrNotExist) || errors.Is(err, syscall.ENOTDIR)
}

// openRegular opens the regular file that a name leads to.
func openRegular(in files, name string) (*os.File, error) {
	resolved, err := resolve(in, name)
	if err != nil {
		return nil, err
	}
	found, err := in.lstat(resolved)
	if err != nil {
		return nil, err
	}
	if !found.Mode.IsRegular() {
		return nil, &fs.PathError{Op: "open", Path: name, Err: fileops.ErrNotRegular}
	}
	return in.open(resolved)
}

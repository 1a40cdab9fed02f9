package hostfs

import (
	"crypto/rand"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
)

// maxRemoveDepth bounds the recursion of a removal, and so the number of open directories.
const maxRemoveDepth = 32

// RemoveAll deletes a directory that nothing is using. Unlike [os.RemoveAll], it
// handles unreadable directories, and any depth.
func RemoveAll(dir string) error {
	if err := os.Remove(dir); err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	_ = os.Chmod(dir, 0o700) // a failure shows at the next step
	if err := Empty(dir); err != nil {
		return err
	}
	return os.Remove(dir)
}

// Empty is like RemoveAll, but leaves the directory itself.
func Empty(dir string) error {
	top, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer top.Close()
	return empty(top, top, ".", 0)
}

// empty deletes the contents of dir, which is at name under top. It moves directories that lie too deep up
// to top, where a later round deletes them.
func empty(top, dir *os.Root, name string, depth int) error {
	for {
		children, err := someNames(dir)
		if len(children) == 0 {
			return err
		}
		for _, child := range children {
			if err := removeChild(top, dir, path.Join(name, child), depth); err != nil {
				return err
			}
		}
	}
}

// removeChild deletes the entry of dir that is at name under top, with everything below the entry.
func removeChild(top, dir *os.Root, name string, depth int) error {
	base := path.Base(name)
	err := dir.Remove(base)
	if err == nil || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if info, statErr := dir.Lstat(base); statErr != nil || !info.IsDir() {
		return err
	}
	_ = dir.Chmod(base, 0o700) // a failure shows at the next step
	if depth == maxRemoveDepth {
		return top.Rename(name, rand.Text())
	}
	child, err := dir.OpenRoot(base)
	if err != nil {
		return err
	}
	err = empty(top, child, name, depth+1)
	child.Close()
	if err != nil {
		return err
	}
	return dir.Remove(base)
}

// someNames returns the first few thousand names in dir, so that a huge directory takes bounded memory.
func someNames(dir *os.Root) ([]string, error) {
	file, err := dir.Open(".")
	if err != nil {
		return nil, err
	}
	defer file.Close()
	names, err := file.Readdirnames(4096)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return names, err
}

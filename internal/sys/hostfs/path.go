// Package hostfs handles the host's files: it resolves paths, writes files atomically and durably, detects changes,
// and deletes trees that a guest may have made unreadable or very deep. Durable means able to survive a power cut.
package hostfs

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
)

// DefaultMemoryDir is the tmpfs that nearly every Linux machine has.
const DefaultMemoryDir = "/dev/shm"

// Resolve returns an absolute path to the same file, without symbolic links.
func Resolve(path string) (string, error) {
	if !filepath.IsAbs(path) {
		dir, err := os.Getwd()
		if err != nil {
			return "", err
		}
		path = dir + string(filepath.Separator) + path // filepath.Join would apply ".." before links are followed
	}
	return filepath.EvalSymlinks(path)
}

// ResolveParent is like Resolve, but leaves the last element as it is.
func ResolveParent(path string) (string, error) {
	if _, err := os.Stat(path); err != nil {
		return "", err
	}
	dir, name := filepath.Split(path)
	dir, err := Resolve(dir)
	return filepath.Join(dir, name), err
}

// Contains reports whether path is dir or lies under it. Both must be resolved.
func Contains(dir, path string) bool {
	rel, err := filepath.Rel(dir, path)
	return err == nil && filepath.IsLocal(rel)
}

// OpenRoot opens a resolved path, and fails if a symbolic link has replaced any element since it was resolved.
func OpenRoot(path string) (*os.Root, error) {
	if filepath.Dir(path) == path {
		return os.OpenRoot(path)
	}
	parent, err := OpenRoot(filepath.Dir(path))
	if os.IsPermission(err) {
		return os.OpenRoot(path) // this user's guests cannot change a directory that the user cannot read
	}
	if err != nil {
		return nil, err
	}
	defer parent.Close()
	entry, err := parent.Lstat(filepath.Base(path))
	if err != nil {
		return nil, err
	}
	dir, err := parent.OpenRoot(filepath.Base(path))
	if err != nil {
		return nil, err
	}
	if opened, err := dir.Stat("."); err != nil || !os.SameFile(entry, opened) {
		dir.Close()
		return nil, fmt.Errorf("%s was replaced while it was being opened", path)
	}
	return dir, nil
}

// Fingerprint returns a short hash that changes when the size or the time of one of the files does.
func Fingerprint(paths ...string) string {
	hash := sha256.New()
	for _, path := range paths {
		fmt.Fprintln(hash, path)
		if info, err := os.Stat(path); err == nil {
			fmt.Fprintln(hash, info.Size(), info.ModTime().UnixNano())
		}
	}
	return fmt.Sprintf("%.12x", hash.Sum(nil))
}

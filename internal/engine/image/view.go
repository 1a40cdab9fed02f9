//go:build linux

package image

import (
	"cmp"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A View reads the files of an image's unpacked layers as a guest would see them, without mounting anything. Its names
// are relative, and must have no symbolic link before their last element.
type View struct{ Layers []string }

// path returns the host's path of a name.
func (v View) path(name string) (string, error) {
	layer, err := findIn(v.Layers, name)
	if layer == "" {
		return "", cmp.Or(err, error(&fs.PathError{Op: "stat", Path: "/" + name, Err: fs.ErrNotExist}))
	}
	return filepath.Join(layer, name), nil
}

// Lstat describes a file, with the owner and the extended attributes that it has in the image.
func (v View) Lstat(name string) (fs.FileInfo, provider.Entry, error) {
	path, err := v.path(name)
	if err != nil {
		return nil, provider.Entry{}, err
	}
	info, err := os.Lstat(path)
	if err != nil {
		return nil, provider.Entry{}, err
	}
	e := provider.Entry{Mode: info.Mode(), ModTime: info.ModTime()}
	stat := info.Sys().(*syscall.Stat_t)
	owner := tree.Owner{UID: stat.Uid, GID: stat.Gid}
	if info.Mode().Type() == fs.ModeSymlink {
		e.Target, err = os.Readlink(path)
	} else if info.Mode().IsRegular() || info.IsDir() {
		e.Xattrs, err = xattrsOf(path)
	}
	if !hostfs.Privileged() {
		var isMarked bool
		if owner, isMarked = tree.OwnerFromValue(e.Xattrs[tree.OwnerAttribute]); !isMarked {
			owner, _ = tree.OwnerFromAccessTime(time.Unix(stat.Atim.Unix()))
		}
	}
	e.UID, e.GID = owner.UID, owner.GID
	delete(e.Xattrs, tree.OwnerAttribute)
	return info, e, err
}

// xattrsOf returns the extended attributes that an image may give the file or the directory at path.
func xattrsOf(path string) (map[string][]byte, error) {
	if size, _ := unix.Llistxattr(path, nil); size <= 0 { // most files have none, and need not be opened
		return nil, nil
	}
	opened, err := openInLayer(path)
	if err != nil {
		return nil, err
	}
	defer opened.Close()
	return tree.ReadXattrs(opened, tree.KeepsXattr)
}

func openInLayer(path string) (*os.File, error) {
	return os.OpenFile(path, os.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK, 0)
}

// List returns the sorted names that a directory may have. Lstat tells which of them a higher layer has removed.
func (v View) List(dir string) (names []string, _ error) {
	for _, layer := range v.Layers {
		if found, _, err := lookIn(layer, dir); err != nil || !found {
			continue
		}
		path := filepath.Join(layer, dir)
		if info, err := os.Lstat(path); err != nil || !info.IsDir() {
			continue
		}
		entries, err := os.ReadDir(path)
		if err != nil {
			return nil, err
		}
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
	}
	slices.Sort(names)
	return slices.Compact(names), nil
}

// Open opens a regular file.
func (v View) Open(name string) (*os.File, error) {
	path, err := v.path(name)
	if err != nil {
		return nil, err
	}
	return openInLayer(path)
}

//go:build linux

package image

import (
	"archive/tar"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/internal/tree"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

func (u *unpacker) noteMarker(_ *tar.Header, hostPath string) (extract bool, err error) {
	if !strings.HasPrefix(filepath.Base(hostPath), whiteoutPrefix) {
		return true, nil
	}
	name, err := filepath.Rel(u.dir, hostPath)
	u.markers = append(u.markers, name)
	return false, err
}

// applyMarker turns an OCI whiteout into overlayfs's. Either hides only what
// lower layers hold.
func (u *unpacker) applyMarker(marker string) error {
	dir, base := path.Dir(marker), path.Base(marker)
	name := strings.TrimPrefix(base, whiteoutPrefix)
	switch {
	case base == opaqueMarker && dir == ".":
		u.facts.HidesAll = true
		return nil
	case base == opaqueMarker:
		return u.makeOpaque(dir)
	case name == "", name == ".", name == "..":
		return errors.New("it names no file")
	}
	if info, err := u.root.Lstat(path.Join(dir, name)); err == nil {
		if info.IsDir() {
			return u.makeOpaque(path.Join(dir, name))
		}
		return nil
	}
	return u.inDir(dir, func(fd int) error { return unix.Mknodat(fd, name, unix.S_IFCHR, 0) })
}

func (u *unpacker) makeOpaque(dir string) error {
	return u.inDir(dir, func(fd int) error { return unix.Fsetxattr(fd, tree.OpaqueMark, []byte("y"), 0) })
}

func (u *unpacker) inDir(dir string, act func(fd int) error) error {
	file, err := u.root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return act(int(file.Fd()))
}

// findBelow returns the topmost lower layer that has name, or nil.
func (u *unpacker) findBelow(name string) (*os.Root, fs.FileInfo) {
	for _, dir := range u.below {
		layer, err := os.OpenRoot(dir)
		if err != nil {
			break
		}
		if info, err := layer.Lstat(name); err == nil {
			return layer, info
		}
		layer.Close()
	}
	return nil, nil
}

// inheritDir makes a directory that the layer uses but does not list, as the
// layers below have it; overlayfs shows only the topmost one's mode and owner.
// Where that fails, containerd makes a plain one.
func (u *unpacker) inheritDir(dir string) {
	if u.knownDirs[dir] {
		return
	}
	u.knownDirs[dir] = true
	u.remembered += 128 + len(dir)
	u.facts.Size += entryCost
	u.inheritDir(path.Dir(dir))
	if u.root.Mkdir(dir, 0o700) != nil {
		return
	}
	u.setModeLate(dir, fs.ModeDir|0o755)
	layer, info := u.findBelow(dir)
	if layer == nil {
		return
	}
	defer layer.Close()
	if info.IsDir() && u.copyOwner(dir, info) == nil {
		u.setModeLate(dir, info.Mode())
	}
}

func (u *unpacker) copyOwner(name string, from fs.FileInfo) error {
	uid, gid := fileops.Owner(from)
	return u.root.Lchown(name, uid, gid)
}

// copyUp brings the target of a hard link into this layer, if it is in a lower
// one. The link's own header then gives it its mode and attributes.
func (u *unpacker) copyUp(name string) error {
	if _, err := u.root.Lstat(name); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	layer, info := u.findBelow(name)
	if layer == nil {
		return errors.New("its target is not in the image")
	}
	defer layer.Close()
	if !info.Mode().IsRegular() {
		return errors.New("its target is not a regular file")
	}
	if err := u.charge(info.Size()); err != nil {
		return err
	}
	u.inheritDir(path.Dir(name))
	from, err := layer.Open(name)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, err = io.Copy(to, from)
	return errors.Join(err, u.copyOwner(name, info), to.Chmod(info.Mode()&fileops.ModeBits), to.Close())
}

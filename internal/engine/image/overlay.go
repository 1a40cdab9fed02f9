//go:build linux

package image

import (
	"archive/tar"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// These names in a layer's archive are markers, and not files. A whiteout removes one name of the lower layers, and
// the opaque marker removes everything that they have in its directory.
const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// noteMarker is containerd's hook for whiteouts. It keeps each marker for applyMarkers, and has everything else
// extracted.
func (u *unpacker) noteMarker(_ *tar.Header, hostPath string) (extract bool, err error) {
	if !strings.HasPrefix(filepath.Base(hostPath), whiteoutPrefix) {
		return true, nil
	}
	name, err := filepath.Rel(u.dir, hostPath)
	u.markers = append(u.markers, name)
	return false, err
}

// applyMarkers turns OCI's whiteouts into overlayfs's. Either hides only what lower
// layers hold. Opaque directories come first, since they leave less to hide.
func (u *unpacker) applyMarkers() error {
	for _, apply := range []func(dir, base string) error{u.markOpaque, u.markRemoved} {
		for _, marker := range u.markers {
			if err := apply(path.Dir(marker), path.Base(marker)); err != nil {
				return fmt.Errorf("whiteout %q: %w", marker, err)
			}
		}
	}
	return nil
}

// markOpaque handles the marker base in dir if it makes a directory opaque: an opaque marker, or a whiteout of a
// directory that this layer has anew.
func (u *unpacker) markOpaque(dir, base string) error {
	name := strings.TrimPrefix(base, whiteoutPrefix)
	switch {
	case base == opaqueMarker && dir == ".":
		u.info.HidesAll = true
		return nil
	case base == opaqueMarker:
		return u.makeOpaque(dir)
	case name == "", name == ".", name == "..":
		return errors.New("the whiteout names no file")
	}
	if info, err := u.root.Lstat(path.Join(dir, name)); err == nil && info.IsDir() {
		return u.makeOpaque(path.Join(dir, name))
	}
	return nil
}

// markRemoved makes overlayfs's whiteout for the marker base in dir. It makes none that would hide nothing, since
// overlayfs would list a whiteout in a directory that only one layer has.
func (u *unpacker) markRemoved(dir, base string) error {
	if base == opaqueMarker || u.info.HidesAll {
		return nil
	}
	name := strings.TrimPrefix(base, whiteoutPrefix)
	layer, err := findIn(append([]string{u.dir}, u.below...), path.Join(dir, name))
	if layer == "" || layer == u.dir {
		return err
	}
	before, err := u.root.Stat(dir)
	if err != nil {
		return err
	}
	if err := u.inDir(dir, func(fd int) error { return unix.Mknodat(fd, name, unix.S_IFCHR, 0) }); err != nil {
		return err
	}
	return u.root.Chtimes(dir, time.Time{}, before.ModTime())
}

// makeOpaque marks dir so that overlayfs shows nothing of the lower layers in it.
func (u *unpacker) makeOpaque(dir string) error {
	return u.inDir(dir, func(fd int) error { return unix.Fsetxattr(fd, tree.OpaqueMark, []byte("y"), 0) })
}

// inDir calls act with a descriptor of a directory of the layer.
func (u *unpacker) inDir(dir string, act func(fd int) error) error {
	file, err := u.root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	return act(int(file.Fd()))
}

// findIn returns the layer from which overlayfs would show name, or "".
func findIn(layers []string, name string) (string, error) {
	for _, layer := range layers {
		switch found, covers, err := lookIn(layer, name); {
		case found:
			return layer, nil
		case covers, err != nil:
			return "", err
		}
	}
	return "", nil
}

// lookIn reports whether a layer has name, or else covers it in those below. It follows no link.
func lookIn(layer, name string) (found, covers bool, _ error) {
	const flags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC
	dir, err := unix.Open(layer, flags, 0)
	if err != nil {
		return false, false, err
	}
	defer func() { unix.Close(dir) }()
	for element := range strings.SplitSeq(path.Dir(name), "/") {
		next, err := unix.Openat(dir, element, flags, 0)
		switch {
		case errors.Is(err, unix.ENOENT):
			return false, covers, nil
		case errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ELOOP):
			return false, true, nil
		case err != nil:
			return false, false, err
		}
		unix.Close(dir)
		dir = next
		if _, err := unix.Fgetxattr(dir, tree.OpaqueMark, nil); err == nil {
			covers = true
		}
	}
	var stat unix.Stat_t
	if err = unix.Fstatat(dir, path.Base(name), &stat, unix.AT_SYMLINK_NOFOLLOW); errors.Is(err, unix.ENOENT) {
		return false, covers, nil
	}
	return err == nil && stat.Mode&unix.S_IFMT != unix.S_IFCHR, true, err
}

// findBelow returns the lower layer that shows name, which the caller must close, or nil.
func (u *unpacker) findBelow(name string) (*os.Root, fs.FileInfo, error) {
	dir, err := findIn(u.below, name)
	if dir == "" {
		return nil, nil, err
	}
	layer, err := os.OpenRoot(dir)
	if err != nil {
		return nil, nil, err
	}
	info, err := layer.Lstat(name)
	if err != nil {
		layer.Close()
		return nil, nil, err
	}
	return layer, info, nil
}

// inheritDir makes a directory that the layer uses but does not list, as the
// layers below have it; overlayfs shows only the topmost one's mode, owner and time.
// Where it cannot be made, containerd makes a plain one.
func (u *unpacker) inheritDir(dir string) error {
	if u.knownDirs[dir] {
		return nil
	}
	u.knownDirs[dir] = true
	u.heapBytes += 192 + len(dir)
	u.info.Size += entryCost
	if err := u.inheritDir(path.Dir(dir)); err != nil {
		return err
	}
	if u.root.Mkdir(dir, 0o700) != nil {
		return nil // the directory exists, or containerd makes a plain one
	}
	u.setModeLate(dir, fs.ModeDir|0o755)
	layer, info, err := u.findBelow(dir)
	if layer == nil {
		return err
	}
	defer layer.Close()
	if info.IsDir() && u.copyOwner(dir, info) == nil && u.copyOwnerMark(dir, layer) == nil {
		u.setModeLate(dir, info.Mode())
		u.lateTimes[dir] = info.ModTime()
	}
	return nil
}

// copyOwner gives the file name in this layer the owner in from.
func (u *unpacker) copyOwner(name string, from fs.FileInfo) error {
	uid, gid := fileops.Owner(from)
	return u.root.Lchown(name, uid, gid)
}

// copyOwnerMark gives the directory dir in this layer the owner mark, if any, that it has in a lower layer.
func (u *unpacker) copyOwnerMark(dir string, lower *os.Root) error {
	from, err := lower.Open(dir)
	if err != nil {
		return err
	}
	defer from.Close()
	return u.inDir(dir, func(fd int) error {
		var value [32]byte
		size, err := unix.Fgetxattr(int(from.Fd()), tree.OwnerAttribute, value[:])
		if err != nil {
			return nil //nolint:nilerr // the directory has no mark
		}
		return unix.Fsetxattr(fd, tree.OwnerAttribute, value[:size], 0)
	})
}

// copyUp brings the target of a hard link into this layer, if it is in a lower
// one. The link's own header then gives it its mode and attributes, for which it must be writable.
func (u *unpacker) copyUp(name string) error {
	if _, err := u.root.Lstat(name); !errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	layer, info, err := u.findBelow(name)
	if layer == nil {
		return cmp.Or(err, errors.New("the link's target is not in the image"))
	}
	defer layer.Close()
	if !info.Mode().IsRegular() {
		return errors.New("the link's target is not a regular file")
	}
	if err := u.charge(info.Size()); err != nil {
		return err
	}
	if err := u.inheritDir(path.Dir(name)); err != nil {
		return err
	}
	from, err := layer.Open(name)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := u.root.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	_, copyErr := io.Copy(to, from)
	ownerErr := u.copyOwner(name, info)
	modeErr := to.Chmod(info.Mode()&fileops.ModeBits | 0o200) // after the owner, whose change clears a setuid bit
	closeErr := to.Close()
	return errors.Join(copyErr, ownerErr, modeErr, closeErr)
}

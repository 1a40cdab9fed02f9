package jailfs

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// A location is a resolved path: no element is a link, except perhaps the last.
type location struct {
	*mount
	// guest is the absolute path in the guest, and rel the path within the mount.
	guest, rel string
	// info is nil if nothing is there.
	info fs.FileInfo
	// isLower says that the entry is only in the lower directory.
	isLower bool
}

// locateLocked returns the location of a path that has no links before its last element.
func (fsys *FS) locateLocked(elements []string) (location, error) {
	p := location{guest: "/" + strings.Join(elements, "/")}
	for _, m := range fsys.mounts {
		if tree.Within(m.at, p.guest) {
			p.mount = m
		}
	}
	p.rel = path.Join(".", strings.TrimPrefix(p.guest, p.at))
	info, err := p.Lstat(p.rel)
	if errors.Is(err, fs.ErrNotExist) {
		p.info = p.lowerInfo(p.rel)
		p.isLower = p.info != nil
		return p, nil
	}
	p.info = info
	return p, fileops.Cause(err)
}

// resolveLocked walks name from the root, following links. Only the last element may be missing.
func (fsys *FS) resolveLocked(name string, followLast bool) (location, error) {
	if fsys.closed != nil {
		return location{}, fsys.closed
	}
	var walked []string
	pending := strings.SplitN(name, "/", maxSteps+2)
	for steps, hops := 0, 0; len(pending) > 0; steps++ {
		element := pending[0]
		pending = pending[1:]
		switch {
		case steps > maxSteps, len(walked) > maxDepth:
			return location{}, syscall.ENAMETOOLONG
		case element == "", element == ".":
			continue
		case element == "..":
			walked = walked[:max(0, len(walked)-1)]
			continue
		}
		p, err := fsys.locateLocked(append(walked, element))
		isLast := len(pending) == 0
		switch {
		case err != nil:
			return p, err
		case p.info == nil && slices.ContainsFunc(pending, func(e string) bool { return e != "" }):
			return p, syscall.ENOENT
		case p.info == nil, isLast && (!followLast || p.info.Mode()&fs.ModeSymlink == 0):
			return p, nil
		case p.info.IsDir():
			walked = append(walked, element)
			continue
		case p.info.Mode()&fs.ModeSymlink == 0:
			return p, syscall.ENOTDIR
		}
		hops++
		if hops > maxLinkHops {
			return p, syscall.ELOOP
		}
		target, err := p.readlink()
		if err != nil {
			return p, err
		}
		if path.IsAbs(target) {
			walked = nil
		}
		pending = append(strings.Split(target, "/"), pending...)
	}
	return fsys.locateLocked(walked)
}

// findLocked is resolveLocked for an entry that must exist.
func (fsys *FS) findLocked(name string, followLast bool) (location, error) {
	p, err := fsys.resolveLocked(name, followLast)
	if err == nil && p.info == nil {
		err = syscall.ENOENT
	}
	return p, err
}

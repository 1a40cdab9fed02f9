// Package jailfs is a filesystem for a guest that has no kernel: host
// directories joined into one tree, in which links resolve as they would after
// chroot, with a quota and change events.
//
// Containment rests on [os.Root] alone. The resolver here only gives paths
// their meaning, so losing a race with a rename cannot lead outside.
package jailfs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxOpenFiles is how many files may be open at once.
	MaxOpenFiles = 1024

	maxDepth    = 128
	maxSteps    = 1024
	maxLinkHops = 40
)

// An FS is one guest's tree. It implements [fileops.FS], with absolute paths.
type FS struct {
	// mu makes each change and its accounting one step.
	mu sync.Mutex
	// mounts has outer ones first, and layers those of them that are not binds.
	mounts, layers []*mount
	frozen         bool
	thawed         wake.Cond
	quota          quota
	open           map[*File]struct{}
	watches        map[*watch]struct{}
	closed         error
	// keepMark is the argument of [FS.KeepWhile].
	keepMark string
}

type mount struct {
	*os.Root
	at       string
	writable bool
	// owner, if set, is given whatever the guest creates.
	owner *owner

	// A private mount is a layer, which counts against the quota.
	private bool
	lower   *os.Root // may be nil
	hidden  map[string]bool
	journal journal
	// generation counts the changes to a layer's names, so that a sync can tell that there have been none.
	generation uint64
	links      lowerLinks
	// damagedMu guards damaged, which holds the damageKey of each file that the host's disk has failed to write.
	damagedMu sync.Mutex
	damaged   map[string]bool
}

type owner struct{ uid, gid int }

// New makes a tree in dir, an empty private directory, over base, which may be "".
// Its layers may hold limit bytes, or any number if that is zero.
func New(dir, base string, limit int64, binds []provider.Bind) (*FS, error) {
	root, err := openLayer("/", dir, base)
	if err != nil {
		return nil, err
	}
	fsys := &FS{
		mounts: []*mount{root}, layers: []*mount{root},
		quota: quota{limit: limit}, open: map[*File]struct{}{}, watches: map[*watch]struct{}{},
	}
	for _, bind := range binds {
		if err := fsys.bind(bind); err != nil {
			fsys.Close(err)
			return nil, err
		}
	}
	return fsys, nil
}

func (fsys *FS) bind(bind provider.Bind) error {
	if err := (fileops.Files{FS: fsys, Dir: "/"}).Mkdir(context.Background(), bind.Guest, 0o755); err != nil {
		return err
	}
	target, err := fsys.find(bind.Guest, true)
	if err != nil {
		return err
	}
	root, err := hostfs.OpenRoot(bind.Host)
	if err != nil {
		return err
	}
	m := &mount{Root: root, at: target.guest, writable: bind.Writable}
	fsys.mounts = append(fsys.mounts, m)
	info, err := root.Stat(".")
	if err == nil && os.Geteuid() == 0 {
		m.owner = new(owner)
		m.owner.uid, m.owner.gid = fileops.Owner(info)
	}
	return err
}

// Close closes every file, and fails every later call with cause.
func (fsys *FS) Close(cause error) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	fsys.closed = cause
	for file := range fsys.open {
		file.stopListing()
		file.host.Close()
	}
	for w := range fsys.watches {
		w.Fail(cause)
	}
	for _, m := range fsys.mounts {
		m.close()
	}
	fsys.thawed.Broadcast()
}

// A place is a path in which no element but perhaps the last is a link.
type place struct {
	*mount
	guest string
	rel   string
	// info is nil if nothing is there.
	info    fs.FileInfo
	isLower bool
}

func (fsys *FS) locate(elements []string) (place, error) {
	p := place{guest: "/" + strings.Join(elements, "/")}
	for _, m := range fsys.mounts {
		if tree.Within(m.at, p.guest) {
			p.mount = m
		}
	}
	p.rel = path.Join(".", strings.TrimPrefix(p.guest, p.at))
	info, err := p.Lstat(p.rel)
	if errors.Is(err, fs.ErrNotExist) {
		p.info = p.below(p.rel)
		p.isLower = p.info != nil
		return p, nil
	}
	p.info = info
	return p, fileops.Cause(err)
}

// resolve walks name from the root. Only its last element may be missing.
func (fsys *FS) resolve(name string, followLast bool) (place, error) {
	if fsys.closed != nil {
		return place{}, fsys.closed
	}
	var walked []string
	pending := strings.SplitN(name, "/", maxSteps+2)
	for steps, hops := 0, 0; len(pending) > 0; steps++ {
		element := pending[0]
		pending = pending[1:]
		switch {
		case steps > maxSteps, len(walked) > maxDepth:
			return place{}, syscall.ENAMETOOLONG
		case element == "", element == ".":
			continue
		case element == "..":
			walked = walked[:max(0, len(walked)-1)]
			continue
		}
		p, err := fsys.locate(append(walked, element))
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
		if hops++; hops > maxLinkHops {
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
	return fsys.locate(walked)
}

func (fsys *FS) find(name string, followLast bool) (place, error) {
	p, err := fsys.resolve(name, followLast)
	if err == nil && p.info == nil {
		err = syscall.ENOENT
	}
	return p, err
}

// Package jailfs is a filesystem for a guest that has no kernel: host directories joined into one tree, in
// which links resolve as they would after chroot, with a quota and change events.
//
// A mount is a bind or a layer. A bind shows a host directory as it is. A layer is a private upper directory,
// which counts against the quota, over an optional lower directory that never changes. An entry is copied up
// from the lower directory when it is first changed, and a removed name of the lower directory is hidden.
//
// Containment rests on [os.Root] alone. The resolver here only gives paths their meaning, so losing a race with
// a rename cannot lead outside.
package jailfs

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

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
	// mu guards all the fields but keepMark, and each mount's hidden, generation and links. Holding mu makes each
	// change and its accounting one step.
	mu sync.Mutex
	// mounts has outer mounts first. layers holds the mounts that are not binds.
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

// A mount is a bind or a layer, at the guest's path at. Root is the bound directory, or the layer's upper directory.
type mount struct {
	*os.Root
	at       string
	writable bool
	// owner, if set, becomes the owner of whatever the guest creates.
	owner *owner

	// private is set for a layer. The fields below it are for layers only.
	private bool
	lower   *os.Root // may be nil
	// hidden holds the paths of the lower directory that the guest has removed or replaced.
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

// bind mounts a host directory. It runs only in New, before fsys is shared, so it needs no lock.
func (fsys *FS) bind(bind provider.Bind) error {
	if info, err := os.Stat(bind.Host); err == nil && !info.IsDir() {
		return fmt.Errorf("%w: wasm binds only directories; copy %s in instead", errors.ErrUnsupported, bind.Host)
	}
	if err := (fileops.Files{FS: fsys, Dir: "/"}).Mkdir(context.Background(), bind.Guest, 0o755); err != nil {
		return err
	}
	target, err := fsys.findLocked(bind.Guest, true)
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
	if err != nil {
		return err
	}
	if os.Geteuid() == 0 {
		m.owner = new(owner)
		m.owner.uid, m.owner.gid = fileops.Owner(info)
	}
	return nil
}

// Close closes every file, and fails every later call with cause.
func (fsys *FS) Close(cause error) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	fsys.closed = cause
	for file := range fsys.open {
		file.stopListingLocked()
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

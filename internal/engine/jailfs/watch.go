package jailfs

import (
	"path"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// A watch is the queue of events for one call of [FS.Watch].
type watch struct {
	fileops.Changes
	dir       string
	recursive bool
}

// Watch reports the changes made through fsys. It does not see what the host
// does to a bind.
func (fsys *FS) Watch(dir string, recursive bool) (provider.Watcher, error) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	p, err := fsys.findLocked(dir, true)
	if err != nil {
		return nil, err
	}
	if !p.info.IsDir() {
		return nil, syscall.ENOTDIR
	}
	w := &watch{dir: p.guest, recursive: recursive}
	w.Stop = func() {
		fsys.mu.Lock()
		defer fsys.mu.Unlock()
		delete(fsys.watches, w)
	}
	fsys.watches[w] = struct{}{}
	return w, nil
}

// notifyLocked queues an event for each watch that covers name.
func (fsys *FS) notifyLocked(name string, op provider.FileOp) {
	for w := range fsys.watches {
		if path.Dir(name) == w.dir || w.recursive && tree.Within(w.dir, path.Dir(name)) {
			w.Add(provider.FileEvent{Path: strings.TrimPrefix(name[len(w.dir):], "/"), Op: op})
		}
	}
}

// noteMovedLocked updates the paths of the open files after a rename, and notifies the watches.
func (fsys *FS) noteMovedLocked(from, to string) {
	for file := range fsys.open {
		if tree.Within(from, file.guest) {
			file.guest = to + file.guest[len(from):]
		}
	}
	fsys.notifyLocked(from, provider.FileRenamed)
	fsys.notifyLocked(to, provider.FileCreated)
}

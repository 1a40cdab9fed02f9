//go:build linux

// Package bindwatch reports the changes that are made to a host directory, for an engine whose guest would not hear of
// them. A guest may be changing the directory too, so no link in it is trusted.
package bindwatch

import (
	"context"
	"io/fs"
	"maps"
	"os"
	"path"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/wake"
)

const (
	// maxDirs bounds the directories that are watched in one tree. Those nearest the top come first.
	maxDirs = 1 << 13
	// maxPending bounds the changes that wait to be reported. Past it, only the top is.
	maxPending = 1 << 12
	// batchTime is how long changes are gathered, since one save by an editor is several.
	batchTime = 20 * time.Millisecond
)

// A watch is one call of Run.
type watch struct {
	top     *os.File
	inotify *inotify
	// dirs maps each watched directory to its watch descriptor. Only Run's goroutine uses it.
	dirs map[string]int32

	// mu guards pending, which has the events for each name, joined.
	mu      sync.Mutex
	pending map[string]uint32
	changed chan struct{}
}

// Run calls report with the names that have changed below host, until ctx ends. host is a directory or a file, and its
// path has no links. The names are relative to host, which is itself ".".
func Run(ctx context.Context, host string, report func(names []string)) error {
	top, err := openBeneath(unix.AT_FDCWD, host, 0)
	if err != nil {
		return err
	}
	defer top.Close()
	w := &watch{top: top, dirs: map[string]int32{}, pending: map[string]uint32{}, changed: make(chan struct{}, 1)}
	if w.inotify, err = acquire(); err != nil {
		return err
	}
	defer release()
	defer w.removeTree(".")
	w.addTree(ctx, ".")
	for {
		select {
		case <-w.changed:
		case <-ctx.Done():
		}
		if !wake.Sleep(ctx, batchTime) {
			return nil
		}
		if names := w.takePending(ctx); len(names) > 0 {
			report(names)
		}
	}
}

// openBeneath opens a path with O_PATH, and follows no link.
func openBeneath(dir int, name string, resolve uint64) (*os.File, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: resolve | unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(dir, name, how)
	if err != nil {
		return nil, &os.PathError{Op: "watch", Path: name, Err: err}
	}
	return os.NewFile(uintptr(fd), name), nil
}

// note queues an event. It must not block, since all watches share its caller.
func (w *watch) note(name string, event uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if len(w.pending) >= maxPending {
		name, event = ".", unix.IN_Q_OVERFLOW
	}
	w.pending[name] |= event
	select {
	case w.changed <- struct{}{}:
	default:
	}
}

// takePending returns the names that have changed, once the watches have caught up with them.
func (w *watch) takePending(ctx context.Context) []string {
	w.mu.Lock()
	events := w.pending
	w.pending = map[string]uint32{}
	w.mu.Unlock()
	const entryChanged = unix.IN_CREATE | unix.IN_DELETE | unix.IN_MOVE
	var renewed []string
	for name, event := range events {
		if event&unix.IN_Q_OVERFLOW != 0 || event&unix.IN_ISDIR != 0 && event&entryChanged != 0 {
			w.removeTree(name)
			renewed = append(renewed, name)
		}
	}
	for _, name := range renewed {
		w.addTree(ctx, name)
	}
	return slices.Sorted(maps.Keys(events))
}

// addTree watches a directory and those below it, level by level.
func (w *watch) addTree(ctx context.Context, dir string) {
	for queue := []string{dir}; len(queue) > 0 && len(w.dirs) < maxDirs && ctx.Err() == nil; queue = queue[1:] {
		for _, name := range w.addDir(queue[0]) {
			if len(queue) < maxDirs {
				queue = append(queue, path.Join(queue[0], name))
			}
		}
	}
}

// addDir watches one directory, and returns the names of the directories in it. A directory that has gone, that may not
// be read, or that is past the kernel's limit on watches is passed over.
func (w *watch) addDir(dir string) (subdirs []string) {
	if _, isWatched := w.dirs[dir]; isWatched {
		return nil
	}
	file := w.top
	if dir != "." {
		var err error
		if file, err = openBeneath(int(w.top.Fd()), dir, unix.RESOLVE_BENEATH|unix.RESOLVE_NO_XDEV); err != nil {
			return nil
		}
		defer file.Close()
	}
	descriptor, err := w.inotify.add(file, place{w, dir})
	if err != nil {
		return nil
	}
	w.dirs[dir] = descriptor
	listing, err := os.OpenFile(pathOf(file), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer listing.Close()
	for err == nil && len(subdirs) < maxDirs {
		var entries []fs.DirEntry
		entries, err = listing.ReadDir(1024)
		for _, entry := range entries {
			if entry.IsDir() {
				subdirs = append(subdirs, entry.Name())
			}
		}
	}
	return subdirs
}

// removeTree stops watching a directory and those below it, which may now be outside the top.
func (w *watch) removeTree(top string) {
	if _, isWatched := w.dirs[top]; !isWatched {
		return
	}
	for dir, descriptor := range w.dirs {
		if top == "." || tree.Within(top, dir) {
			w.inotify.remove(descriptor, place{w, dir})
			delete(w.dirs, dir)
		}
	}
}

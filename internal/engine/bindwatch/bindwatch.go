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
	// timeShare bounds the work that a guest can cause, which no cgroup counts, to one part in so many of a processor.
	timeShare = 20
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
		began := time.Now()
		names := w.takePending(ctx)
		took := time.Since(began)
		if len(names) > 0 {
			report(names)
		}
		wake.Sleep(ctx, (timeShare-1)*took)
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
// be read, or that is past a limit on watches is passed over.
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
	if !w.isReadable(file) {
		return nil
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

// isReadable reports whether a guest, which acts as the owner of the top, may list a directory.
func (w *watch) isReadable(dir *os.File) bool {
	var top, stat unix.Stat_t
	if unix.Fstat(int(w.top.Fd()), &top) != nil || unix.Fstat(int(dir.Fd()), &stat) != nil {
		return false
	}
	const byGroup, byOthers = 0o050, 0o005
	return stat.Uid == top.Uid || stat.Gid == top.Gid && stat.Mode&byGroup == byGroup || stat.Mode&byOthers == byOthers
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

//go:build linux

package guest

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/fsnotify/fsnotify"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// changeOps maps inotify's events to changes, in the order in which those of one event are reported.
var changeOps = []struct {
	event  fsnotify.Op
	change provider.FileOp
}{
	{fsnotify.Create, provider.FileCreated},
	{fsnotify.Write, provider.FileWritten},
	{fsnotify.Chmod, provider.FileModeChanged},
	{fsnotify.Rename, provider.FileRenamed},
	{fsnotify.Remove, provider.FileRemoved},
}

// A fileWatcher implements [provider.Watcher] with inotify.
type fileWatcher struct {
	fileops.Changes
	notifier  *fsnotify.Watcher
	user      identity
	root      string
	recursive bool
}

// Watch reports changes to the entries of dir and, if recursive is set, to all that is below dir.
func (f files) Watch(ctx context.Context, dir string, recursive bool) (provider.Watcher, error) {
	info, err := f.Stat(ctx, dir, true)
	if err != nil {
		return nil, err
	}
	if !info.Mode.IsDir() {
		return nil, syscall.ENOTDIR
	}
	w := &fileWatcher{user: f.user, recursive: recursive}
	if w.root, err = filepath.EvalSymlinks(f.Abs(dir)); err != nil {
		return nil, fileops.Cause(err)
	}
	if w.notifier, err = fsnotify.NewWatcher(); err != nil {
		return nil, err
	}
	w.Stop = func() { w.notifier.Close() }
	if err := w.addDir(w.root, false); err != nil {
		w.Stop()
		return nil, err
	}
	go w.relay()
	return w, nil
}

// addDir watches dir and, in a recursive watch, all directories below it. In a new directory, entries may have been
// made before the watch began, so addDir reports those as created.
func (w *fileWatcher) addDir(dir string, isNew bool) error {
	err := w.user.do(func() error { return w.notifier.Add(dir) })
	if errors.Is(err, syscall.ENOSPC) {
		return fmt.Errorf("%w: too many directories to watch", provider.ErrLimit)
	}
	if err != nil || !w.recursive {
		return err
	}
	entries, err := queryAs(w.user, func() ([]fs.DirEntry, error) { return os.ReadDir(dir) })
	for _, entry := range entries {
		name := filepath.Join(dir, entry.Name())
		if isNew {
			w.report(name, provider.FileCreated)
		}
		if !entry.IsDir() {
			continue
		}
		if err := w.addDir(name, isNew); errors.Is(err, provider.ErrLimit) {
			return err // any other error means that the directory has gone, or that the user may not read it
		}
	}
	return fileops.Cause(err)
}

// relay handles inotify's events until the watcher is stopped.
func (w *fileWatcher) relay() {
	for {
		select {
		case event, open := <-w.notifier.Events:
			if !open {
				return
			}
			w.handle(event)
		case err := <-w.notifier.Errors:
			if errors.Is(err, fsnotify.ErrEventOverflow) {
				w.Fail(fileops.ErrChangesLost)
			}
		}
	}
}

// handle reports one event, and extends a recursive watch to a new directory.
func (w *fileWatcher) handle(event fsnotify.Event) {
	for _, op := range changeOps {
		if event.Has(op.event) {
			w.report(event.Name, op.change)
		}
	}
	if !w.recursive || !event.Has(fsnotify.Create) {
		return
	}
	if info, err := os.Lstat(event.Name); err == nil && info.IsDir() {
		if err := w.addDir(event.Name, true); errors.Is(err, provider.ErrLimit) {
			w.Fail(err)
		}
	}
}

// report queues a change under the file's path relative to the watched directory.
func (w *fileWatcher) report(name string, op provider.FileOp) {
	if relative, err := filepath.Rel(w.root, name); err == nil {
		w.Add(provider.FileEvent{Path: relative, Op: op})
	}
}

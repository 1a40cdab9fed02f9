//go:build linux

// Package copies keeps the layers of a guest that cannot mount overlays. Each layer's tree is copied into place, and
// a stamp is taken of each file: enough of its metadata and contents to tell later whether it has changed. A layer's
// changes are the files that no longer match their stamps.
package copies

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/moby/sys/mountinfo"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// Layers holds a guest's layers, which are numbered as in [provider.Saver]. The zero value has none.
type Layers struct {
	// FindHoles is for a kernel that does not say where a file's holes are.
	FindHoles bool

	// mu guards all, and is held for the whole of each Copy and Changes.
	mu  sync.Mutex
	all []*layer
}

// A layer is one directory whose changes are tracked.
type layer struct {
	// The children of stamp describe what the directory held at first.
	stamp
	path string
	// dir is the directory that was at path when the layer was made. It stays open.
	dir *os.Root
	// skip lists the paths below path that are no part of the layer.
	skip []string
	// top describes the directory itself, for when the workload has removed it.
	top provider.Entry
}

// extractOver writes a tree over what a directory holds, with the owners that the tree gives.
var extractOver = tree.ExtractOptions{Privileged: true, Over: true}

// open returns the directory that is at the layer's path now. Unlike a real mount, a layer can be moved or removed.
// If it was moved and nothing took its place, open returns the moved directory; if it was removed, nil.
func (l *layer) open() *os.Root {
	if dir, err := os.OpenRoot(l.path + "/."); err == nil {
		return dir
	}
	if _, err := tree.Names(l.dir); err != nil {
		return nil
	}
	dir, _ := l.dir.OpenRoot(".") // dir is nil after a failure
	return dir
}

// Copy makes layer n, which must be the next, at the existing directory at, from the tree that write sends.
// Layer 0 is a set of changes to what is there, and nothing may be using the directory yet. A later layer replaces
// what is there.
func (ls *Layers) Copy(ctx context.Context, n int, at string, write func(provider.TreeWriter) error) error {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if n != len(ls.all) {
		return fmt.Errorf("%w: layer %d comes after %d others", fs.ErrInvalid, n, len(ls.all))
	}
	dir, err := os.OpenRoot(at + "/.")
	if err != nil {
		return fileops.Cause(err)
	}
	l := &layer{path: at, dir: dir}
	if n == 0 {
		err = l.applyChanges(ctx, write)
	} else {
		err = l.replaceContents(ctx, write)
	}
	if err != nil {
		dir.Close()
		return err
	}
	ls.all = append(ls.all, l)
	return nil
}

// applyChanges writes a tree of changes over the root, and stamps the result.
func (l *layer) applyChanges(ctx context.Context, write func(provider.TreeWriter) error) error {
	copied := map[string]bool{}
	noteCopied := func(e *provider.Entry) bool {
		copied[e.Path] = true
		return true
	}
	err := tree.Extract(l.path, extractOver, func(w provider.TreeWriter) error {
		return write(tree.Rewrite(w, noteCopied))
	})
	if err != nil {
		return err
	}
	l.skip = []string{"dev", "proc", "sys"}
	s := stamper{ctx: ctx, skip: l.skip}
	l.children, err = s.stampAll(l.dir, ".", func(path string) bool { return copied[path] })
	return err
}

// replaceContents puts a tree in place of what the directory holds. It copies and stamps the tree in a draft
// directory first, so that a failure loses nothing, and a running command cannot change a file before its stamp.
func (l *layer) replaceContents(ctx context.Context, write func(provider.TreeWriter) error) error {
	if err := checkNoMountsIn(l.path); err != nil {
		return err
	}
	draftName := fileops.DraftName()
	if err := l.dir.Mkdir(draftName, 0o700); err != nil {
		return fileops.Cause(err)
	}
	defer l.dir.RemoveAll(draftName) //nolint:errcheck // a draft is in no snapshot
	setTopAside := func(e *provider.Entry) bool {
		if e.Path == "." {
			l.top = *e
		}
		return e.Path != "."
	}
	err := tree.Extract(filepath.Join(l.path, draftName), extractOver, func(w provider.TreeWriter) error {
		return write(tree.Rewrite(w, setTopAside))
	})
	if err != nil {
		return err
	}
	draft, err := l.dir.OpenRoot(draftName)
	if err != nil {
		return err
	}
	defer draft.Close()
	s := stamper{ctx: ctx}
	if l.children, err = s.stampAll(draft, ".", func(string) bool { return true }); err != nil {
		return err
	}
	if err := l.removeAllBut(draftName); err != nil {
		return err
	}
	if err := l.moveOutOf(draftName); err != nil {
		return err
	}
	if err := l.dir.Remove(draftName); err != nil {
		return err
	}
	return tree.Extract(l.path, tree.ExtractOptions{Privileged: true}, func(w provider.TreeWriter) error {
		return w.Entry(l.top)
	})
}

// checkNoMountsIn refuses a directory with a mount point below it, since that could be only partly emptied.
func checkNoMountsIn(dir string) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	inside, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return m.Mountpoint == dir || !tree.Within(dir, m.Mountpoint), false
	})
	if len(inside) > 0 {
		return fmt.Errorf("%w: a copy cannot cover %s, which the runtime has mounted",
			errors.ErrUnsupported, inside[0].Mountpoint)
	}
	return err
}

// removeAllBut empties the layer's directory, except for the entry named keep.
func (l *layer) removeAllBut(keep string) error {
	names, err := tree.Names(l.dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		if name == keep {
			continue
		}
		if err := l.dir.RemoveAll(name); err != nil {
			return err
		}
	}
	return nil
}

// moveOutOf moves the stamped entries from the draft up into the layer's directory.
func (l *layer) moveOutOf(draftName string) error {
	for i, child := range l.children {
		if err := l.dir.Rename(draftName+"/"+child.name, child.name); err != nil {
			return err
		}
		// The rename has set the entry's change time, so its stamp is brought up to date. But a file with several
		// names keeps its old stamp, so that it looks changed under all its names alike.
		info, err := l.dir.Lstat(child.name)
		if err != nil {
			continue
		}
		if _, isShared := fileops.SharedInode(info); info.IsDir() || !isShared {
			l.children[i].changeTime = changeTime(info)
		}
	}
	return nil
}

//go:build linux

// Package copies keeps the layers of a guest that cannot mount. Each tree is
// copied into place and stamped, and a layer's changes are what no longer
// matches its stamps.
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

// Layers are numbered as in [provider.Saver].
type Layers struct {
	// FindHoles is for a kernel that does not say where a file's holes are.
	FindHoles bool

	mu  sync.Mutex
	all []*layer
}

type layer struct {
	stamp
	path string
	held *os.Root
	skip []string
	// top stands for the directory if that is gone.
	top provider.Entry
}

// open returns the directory at the layer's path, or else the one that was moved
// away from there, or else nil. Neither could happen to a real mount.
func (l *layer) open() *os.Root {
	if dir, err := os.OpenRoot(l.path + "/."); err == nil {
		return dir
	}
	if _, err := tree.Names(l.held); err != nil {
		return nil
	}
	dir, _ := l.held.OpenRoot(".") // which gives nil if it fails
	return dir
}

// Copy makes the next layer, at a directory that exists. The first is changes to what
// is there, which nothing may be using yet. A later one takes the place of what is there.
func (ls *Layers) Copy(ctx context.Context, n int, at string, write func(provider.TreeWriter) error) (err error) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if n != len(ls.all) {
		return fmt.Errorf("%w: layer %d comes after %d others", fs.ErrInvalid, n, len(ls.all))
	}
	l := &layer{path: at}
	if l.held, err = os.OpenRoot(at + "/."); err != nil {
		return fileops.Cause(err)
	}
	if n == 0 {
		err = l.lieOver(ctx, write)
	} else {
		err = l.replace(ctx, write)
	}
	if err != nil {
		l.held.Close()
		return err
	}
	ls.all = append(ls.all, l)
	return nil
}

func (l *layer) lieOver(ctx context.Context, write func(provider.TreeWriter) error) error {
	copied := map[string]bool{}
	err := tree.Extract(l.path, tree.ExtractOptions{Privileged: true, Over: true}, func(w provider.TreeWriter) error {
		return write(tree.Rewrite(w, func(e *provider.Entry) bool {
			copied[e.Path] = true
			return true
		}))
	})
	if err != nil {
		return err
	}
	l.skip = []string{"dev", "proc", "sys"}
	l.children, err = (&stamper{ctx: ctx, skip: l.skip}).stampAll(l.held, ".", func(path string) bool { return copied[path] })
	return err
}

// replace copies and stamps in a draft, so that a failure costs nothing, and a running command changes nothing unseen.
func (l *layer) replace(ctx context.Context, write func(provider.TreeWriter) error) error {
	if err := checkNoMountsIn(l.path); err != nil {
		return err
	}
	name := fileops.DraftName()
	if err := l.held.Mkdir(name, 0o700); err != nil {
		return fileops.Cause(err)
	}
	defer l.held.RemoveAll(name) //nolint:errcheck // a draft is in no snapshot
	err := tree.Extract(filepath.Join(l.path, name), tree.ExtractOptions{Privileged: true, Over: true}, func(w provider.TreeWriter) error {
		return write(tree.Rewrite(w, func(e *provider.Entry) bool {
			if e.Path == "." {
				l.top = *e
			}
			return e.Path != "."
		}))
	})
	if err != nil {
		return err
	}
	draft, err := l.held.OpenRoot(name)
	if err != nil {
		return err
	}
	defer draft.Close()
	if l.children, err = (&stamper{ctx: ctx}).stampAll(draft, ".", func(string) bool { return true }); err != nil {
		return err
	}
	if err := errors.Join(l.moveUp(name), l.held.Remove(name)); err != nil {
		return err
	}
	return tree.Extract(l.path, tree.ExtractOptions{Privileged: true}, func(w provider.TreeWriter) error { return w.Entry(l.top) })
}

// checkNoMountsIn refuses a directory that could be only partly emptied.
func checkNoMountsIn(dir string) error {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return err
	}
	inside, err := mountinfo.GetMounts(func(m *mountinfo.Info) (skip, stop bool) {
		return m.Mountpoint == dir || !tree.Within(dir, m.Mountpoint), false
	})
	if len(inside) > 0 {
		err = fmt.Errorf("%w: a copy cannot cover %s, which the runtime has mounted", errors.ErrUnsupported, inside[0].Mountpoint)
	}
	return err
}

func (l *layer) moveUp(draft string) error {
	covered, err := tree.Names(l.held)
	for _, name := range covered {
		if err == nil && name != draft {
			err = l.held.RemoveAll(name)
		}
	}
	if err != nil {
		return err
	}
	for i, child := range l.children {
		if err := l.held.Rename(draft+"/"+child.name, child.name); err != nil {
			return err
		}
		// The rename counts as a change. It must go on doing so for a file whose other names see it as one.
		if info, err := l.held.Lstat(child.name); err == nil {
			if _, isShared := fileops.SharedInode(info); info.IsDir() || !isShared {
				l.children[i].changed = changeTime(info)
			}
		}
	}
	return nil
}

package jailfs

import (
	"context"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// openLayer puts an empty private directory over lower, which may be "".
func openLayer(at, upper, lower string) (m *mount, err error) {
	m = &mount{at: at, writable: true, private: true, hidden: map[string]bool{}, damaged: map[string]bool{}}
	m.journal.path = upper + journalSuffix
	m.generation = 1 // so that a file which was never synced is out of date
	if m.Root, err = os.OpenRoot(upper); err != nil || lower == "" {
		return m, err
	}
	if m.lower, err = os.OpenRoot(lower); err == nil {
		if info, statErr := m.lower.Stat("."); statErr == nil {
			err = m.imitate(".", info)
		}
	}
	if err != nil {
		m.close()
	}
	return m, err
}

func (m *mount) close() {
	m.Close()
	m.journal.close()
	if m.lower != nil {
		m.lower.Close()
	}
}

// Mount adds the next layer: upper, an empty private directory, over lower.
func (fsys *FS) Mount(at, upper, lower string) error {
	fsys.lockToChange()
	defer fsys.mu.Unlock()
	p, err := fsys.find(at, true)
	if err != nil {
		return err
	}
	if !p.info.IsDir() || fsys.holdsMount(p) {
		return syscall.EBUSY
	}
	m, err := openLayer(p.guest, upper, lower)
	if err == nil {
		fsys.layers, fsys.mounts = append(fsys.layers, m), append(fsys.mounts, m)
	}
	return err
}

// SetFrozen makes every change wait, or lets them go on.
func (fsys *FS) SetFrozen(frozen bool) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	fsys.frozen = frozen
	fsys.thawed.Broadcast()
}

func (fsys *FS) lockToChange() {
	for fsys.mu.Lock(); fsys.frozen && fsys.closed == nil; {
		_ = fsys.thawed.Wait(context.Background(), &fsys.mu) // this context never ends
	}
}

// asRoot shows everything as root's, whoever owns it on the host.
func asRoot(e *provider.Entry) { e.UID, e.GID = 0, 0 }

// Changes writes a layer of a frozen filesystem.
func (fsys *FS) Changes(ctx context.Context, layer int, w provider.TreeWriter) error {
	fsys.mu.Lock()
	m := fsys.layers[layer]
	fsys.mu.Unlock()
	return m.writeChanges(ctx, w)
}

func (m *mount) writeChanges(ctx context.Context, w provider.TreeWriter) error {
	gone := maps.Clone(m.hidden)
	merged := map[string]bool{} // the directories through which the lower one shows
	walker := tree.Walker{Partial: true}
	err := walker.Walk(ctx, m.Root, tree.Rewrite(&damageFilter{to: w, mount: m}, func(e *provider.Entry) bool {
		if asRoot(e); e.Mode.IsDir() {
			e.Opaque, merged[e.Path] = gone[e.Path], !m.isHidden(e.Path)
		}
		delete(gone, e.Path)
		return true
	}))
	for name := range gone {
		if err == nil && merged[path.Dir(name)] {
			err = w.Entry(provider.Entry{Path: name, Removed: true})
		}
	}
	return err
}

// Walk writes a directory of a frozen filesystem, as far as it is in one mount.
func (fsys *FS) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	fsys.mu.Lock()
	p, err := fsys.find(dir, true)
	fsys.mu.Unlock()
	if err != nil {
		return err
	}
	if !p.info.IsDir() {
		return syscall.ENOTDIR
	}
	sides := []*os.Root{p.source()}
	if info := p.below(p.rel); !p.isLower && info != nil && info.IsDir() {
		sides = append(sides, p.lower)
	}
	isDir := map[string]bool{} // of what has been written
	once := tree.Rewrite(w, func(e *provider.Entry) bool {
		_, written := isDir[e.Path]
		asRoot(e)
		isDir[e.Path] = e.Mode.IsDir()
		return !written
	})
	for _, side := range sides {
		top, err := side.OpenRoot(p.rel + "/.")
		if err != nil {
			return fileops.Cause(err)
		}
		err = (&tree.Walker{Skip: func(name string) bool {
			dir, written := isDir[name]
			return slices.Contains(skip, name) || written && !dir || side == p.lower && p.hidden[strings.TrimPrefix(p.rel+"/"+name, "./")]
		}}).Walk(ctx, top, once)
		if top.Close(); err != nil {
			return err
		}
	}
	return nil
}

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

// openLayer opens a layer at the guest's path at, with the private directory upper over lower, which may be "".
func openLayer(at, upper, lower string) (m *mount, err error) {
	m = &mount{at: at, writable: true, private: true, hidden: map[string]bool{}, damaged: map[string]bool{}}
	m.journal.path = upper + journalSuffix
	m.generation = 1 // so that a file which was never synced is out of date
	if m.Root, err = os.OpenRoot(upper); err != nil || lower == "" {
		return m, err
	}
	if err := m.openLower(lower); err != nil {
		m.close()
		return m, err
	}
	return m, nil
}

// openLower opens the lower directory, and gives the upper directory the same mode and time.
func (m *mount) openLower(lower string) (err error) {
	if m.lower, err = os.OpenRoot(lower); err != nil {
		return err
	}
	if info, err := m.lower.Stat("."); err == nil {
		return m.copyMetadata(".", info)
	}
	return nil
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
	p, err := fsys.findLocked(at, true)
	if err != nil {
		return err
	}
	if !p.info.IsDir() || fsys.holdsMountLocked(p) {
		return syscall.EBUSY
	}
	m, err := openLayer(p.guest, upper, lower)
	if err != nil {
		return err
	}
	fsys.layers = append(fsys.layers, m)
	fsys.mounts = append(fsys.mounts, m)
	return nil
}

// SetFrozen makes every change wait, or lets them go on.
func (fsys *FS) SetFrozen(frozen bool) {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	fsys.frozen = frozen
	fsys.thawed.Broadcast()
}

// lockToChange locks fsys.mu, and waits until the filesystem is not frozen. The caller must unlock.
func (fsys *FS) lockToChange() {
	fsys.mu.Lock()
	for fsys.frozen && fsys.closed == nil {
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

// writeChanges writes the entries of the upper directory, and then a removal for each hidden name that nothing
// has replaced.
func (m *mount) writeChanges(ctx context.Context, w provider.TreeWriter) error {
	gone := maps.Clone(m.hidden)
	merged := map[string]bool{} // the directories through which the lower directory shows
	walker := tree.Walker{Partial: true}
	err := walker.Walk(ctx, m.Root, tree.Rewrite(&damageFilter{to: w, mount: m}, func(e *provider.Entry) bool {
		asRoot(e)
		if e.Mode.IsDir() {
			e.Opaque = gone[e.Path]
			merged[e.Path] = !m.isHidden(e.Path)
		}
		delete(gone, e.Path)
		return true
	}))
	if err != nil {
		return err
	}
	for name := range gone {
		if !merged[path.Dir(name)] {
			continue
		}
		if err := w.Entry(provider.Entry{Path: name, Removed: true}); err != nil {
			return err
		}
	}
	return nil
}

// Walk writes a directory of a frozen filesystem, with its upper and lower sides merged. It enters no other mount.
func (fsys *FS) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	fsys.mu.Lock()
	p, err := fsys.findLocked(dir, true)
	fsys.mu.Unlock()
	if err != nil {
		return err
	}
	if !p.info.IsDir() {
		return syscall.ENOTDIR
	}
	sides := []*os.Root{p.source()}
	if info := p.lowerInfo(p.rel); !p.isLower && info != nil && info.IsDir() {
		sides = append(sides, p.lower)
	}
	isDir := map[string]bool{} // has a key for each path that has been written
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
		walker := tree.Walker{Skip: func(name string) bool {
			dir, written := isDir[name]
			if slices.Contains(skip, name) || written && !dir {
				return true
			}
			return side == p.lower && p.hidden[strings.TrimPrefix(p.rel+"/"+name, "./")]
		}}
		err = walker.Walk(ctx, top, once)
		top.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

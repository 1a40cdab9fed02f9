package build

import (
	"context"
	"io/fs"
	"path"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// withSnapshot calls work with one of the namespace's snapshots.
func (s *session) withSnapshot(
	ctx context.Context, id snapshot.ID, work func(*catalog.Tx, catalog.Snapshot) error,
) error {
	store, err := s.manager.Snapshots()
	if err != nil {
		return err
	}
	return handle.Value(store).Do(ctx, func(t *catalog.Tx) error {
		found, err := t.Use(string(id))
		if err != nil {
			return err
		}
		return work(t, found)
	})
}

// layerFromSnapshot returns a snapshot's changes to its image as a layer, without its mounts.
func (s *session) layerFromSnapshot(ctx context.Context, id snapshot.ID, temporary temporaryFiles) (built.Step, error) {
	return s.writeLayer(ctx, func(w *layerWriter) error {
		return s.withSnapshot(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
			return newTreeExporter(t, w, temporary).export(ctx, found.Root, ".")
		})
	})
}

// A treeExporter writes a tree of the snapshot store to a layer.
type treeExporter struct {
	tx        *catalog.Tx
	w         *layerWriter
	temporary temporaryFiles
	// firstNames has the first name of each file that has several, by its inode.
	firstNames map[uint64]string
	// pending are the directories that are written only if something in them is.
	pending []provider.Entry
}

func newTreeExporter(t *catalog.Tx, w *layerWriter, temporary temporaryFiles) *treeExporter {
	return &treeExporter{tx: t, w: w, temporary: temporary, firstNames: map[uint64]string{}}
}

// export writes a tree at a path. At any path but the top, it covers what was there.
func (x *treeExporter) export(ctx context.Context, ref objects.Ref, at string) error {
	top, err := x.tx.TopOf(ref)
	if err != nil {
		return err
	}
	if at == "." {
		return x.exportChildren(ctx, top, at)
	}
	top.Opaque = true
	return x.exportNode(ctx, top, at)
}

func (x *treeExporter) exportChildren(ctx context.Context, dir merkle.Node, at string) error {
	children, err := x.tx.Children(dir)
	for _, child := range children {
		if err := x.exportNode(ctx, child, path.Join(at, child.Name)); err != nil {
			return err
		}
	}
	return err
}

func (x *treeExporter) exportNode(ctx context.Context, n merkle.Node, name string) error {
	if n.Mode.Type() == fs.ModeSocket || slices.Contains(x.temporary.targets, name) {
		return nil
	}
	e := provider.Entry{
		Path: name, Mode: n.Mode, UID: n.UID, GID: n.GID, ModTime: time.Unix(n.Seconds, int64(n.Nanoseconds)),
		Xattrs: n.Xattrs, Target: n.Target, Major: n.Major, Minor: n.Minor, Removed: n.Removed, Opaque: n.Opaque,
		SameAs: x.firstNames[n.Inode],
	}
	if n.Mode.IsDir() && x.temporary.parents[name] {
		x.pending = append(x.pending, e)
		err := x.exportChildren(ctx, n, name)
		x.pending = x.pending[:max(0, len(x.pending)-1)]
		return err
	}
	for _, dir := range x.pending {
		if err := x.w.write(dir, 0, nil); err != nil {
			return err
		}
	}
	x.pending = nil
	if n.Inode != 0 && e.SameAs == "" {
		x.firstNames[n.Inode] = name
	}
	if err := x.w.write(e, n.Size(), x.tx.Open(ctx, n)); err != nil || !n.Mode.IsDir() {
		return err
	}
	return x.exportChildren(ctx, n, name)
}

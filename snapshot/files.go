package snapshot

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// SaveOptions adjust a [Store.Save].
type SaveOptions struct {
	// Labels are stored with the snapshot. There may be 64, each of up to 1 KiB of plain text, with no "=" in its key.
	Labels map[string]string
}

// Save takes a directory snapshot of the host directory dir. It follows no symbolic link below dir.
func (s *Store) Save(ctx context.Context, dir string, opts SaveOptions) (ID, error) {
	if err := catalog.CheckLabels(opts.Labels); err != nil {
		return "", err
	}
	return s.withNewSnapshot(ctx, func(t *catalog.Tx) (catalog.Snapshot, error) {
		meter := t.Meter("save", dir, catalog.Unknown)
		defer meter.End()
		root, err := saveTree(ctx, t, dir, meter)
		if err != nil {
			return catalog.Snapshot{}, fmt.Errorf("save %s: %w", dir, err)
		}
		return t.Record(catalog.Manifest{Kind: Directory, Labels: opts.Labels, Root: root}, nil)
	})
}

// saveTree stores the host directory dir as a tree.
func saveTree(ctx context.Context, t *catalog.Tx, dir string, meter *catalog.Meter) (objects.Ref, error) {
	b := t.NewBuilder()
	if err := new(tree.Walker).WalkDir(ctx, dir, meter.Over(b)); err != nil {
		return objects.Ref{}, err
	}
	return t.Finish(b, objects.Ref{})
}

// Extract writes a directory snapshot to dir, which must not exist. The directory appears only when it is complete.
// As root, Extract restores owners, setuid bits and devices, as tar does. So extract a guest's files only where other
// users cannot reach them.
func (s *Store) Extract(ctx context.Context, id ID, dir string) error {
	return s.withSnapshot(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
		if found.Kind != Directory {
			return fmt.Errorf("%w: snapshot %.12s is of a %s, not a directory",
				errors.ErrUnsupported, found.ID, found.Kind)
		}
		dir = filepath.Clean(dir)
		if _, err := os.Lstat(dir); err == nil {
			return &fs.PathError{Op: "extract", Path: dir, Err: fs.ErrExist}
		}
		fresh, err := os.MkdirTemp(filepath.Dir(dir), filepath.Base(dir)+hostfs.DraftMark)
		if err != nil {
			return err
		}
		if err := extractAndRename(ctx, t, found.Root, fresh, dir); err != nil {
			removeErr := hostfs.RemoveAll(fresh)
			return errors.Join(err, removeErr)
		}
		return nil
	})
}

// extractAndRename writes the tree root to the empty directory fresh, and renames fresh to dir.
func extractAndRename(ctx context.Context, t *catalog.Tx, root objects.Ref, fresh, dir string) error {
	opts := tree.ExtractOptions{Privileged: hostfs.Privileged()}
	err := tree.Extract(fresh, opts, func(w provider.TreeWriter) error { return t.WriteTree(ctx, root, "unpack", w) })
	if err != nil {
		return err
	}
	return os.Rename(fresh, dir)
}

// treesOf returns the trees of s by their places: "." in a directory snapshot, and otherwise the guest's paths.
func treesOf(s catalog.Snapshot) map[string]objects.Ref {
	if s.Kind == Directory {
		return map[string]objects.Ref{".": s.Root}
	}
	trees := map[string]objects.Ref{"/": s.Root}
	for _, mount := range s.Mounts {
		trees[mount.Path] = mount.Tree
	}
	return trees
}

//go:build linux

package supervisor

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// writeChanges writes one layer. It fails if the disk has lost a write, since the layer would have zeros there.
func (s *stage) writeChanges(ctx context.Context, layer int, w provider.TreeWriter) error {
	if s.interceptor != nil {
		s.interceptor.RejoinLinks()
	}
	synced := make(chan error, 1)
	go func() { synced <- s.syncDisk() }() // beside the reading, which leaves the second sync little to do
	err := s.walkLayer(ctx, layer, w)
	<-synced
	if syncErr := s.syncDisk(); syncErr != nil {
		return syncErr
	}
	if err != nil {
		return err
	}
	if disk := s.disk.Load(); disk != nil && disk.hadFailed {
		// The journal has taken the disk back to a moment before the failure.
		return w.Entry(provider.Entry{Path: tree.OtherNames, Omitted: errDiskFailed})
	}
	return nil
}

func (s *stage) walkLayer(ctx context.Context, layer int, w provider.TreeWriter) error {
	if layer > 0 {
		return s.walkOverlay(ctx, upperOf(layer), new(tree.Walker), w)
	}
	if s.RuntimeKeepsRoot {
		return errors.New("the supervisor does not have the root's changes")
	}
	root := &tree.Walker{Skip: func(path string) bool {
		return slices.Contains(s.ownOverlays, "/"+path) || "/"+path == TmpMarker
	}}
	if err := s.walkOverlay(ctx, rootUpper("/"), root, w); err != nil {
		return err
	}
	for _, dir := range s.ownOverlays {
		if err := s.walkOverlay(ctx, rootUpper(dir), &tree.Walker{Prefix: dir[1:]}, w); err != nil {
			return err
		}
	}
	return nil
}

func (s *stage) walkOverlay(ctx context.Context, name string, walker *tree.Walker, w provider.TreeWriter) error {
	view, err := s.viewChanges()
	if err != nil {
		return err
	}
	upper := filepath.Join(view, name)
	if _, err := os.Stat(upper); s.OnlyChanges && errors.Is(err, fs.ErrNotExist) {
		return nil // the sandbox ended, or the power was cut, before the guest had written to it
	}
	if !s.Trusted {
		walker.Upper, walker.OwnerMarks = true, s.OwnerMarks
		return walker.WalkDir(ctx, upper, w)
	}
	paths := []string{upper, filepath.Join(changes, name+workSuffix)} // the view has no id for the index's owner
	if mounted := s.overlays[name]; mounted != nil {
		paths = append(paths, mounted.lowers...)
	}
	var dirs []*os.Root
	for _, path := range paths {
		dir, err := os.OpenRoot(path)
		if err != nil {
			return err
		}
		defer dir.Close()
		dirs = append(dirs, dir)
	}
	return walker.WalkOverlay(ctx, tree.Overlay{
		Upper: dirs[0], Work: dirs[1], Lowers: dirs[2:],
		Merged:     func() (*os.Root, error) { return s.openMerged(name) },
		FromMerged: func(e *provider.Entry) { unshift(e, uint32(s.FirstID)) },
	}, w)
}

// viewChanges has the kernel give owners, ACLs and capabilities as the guest sees them.
func (s *stage) viewChanges() (dir string, _ error) {
	if s.FirstID == 0 {
		return changes, nil
	}
	const view = "changes.view"
	if _, err := os.Stat(view); err == nil {
		return view, nil
	}
	ids := idRange(s.FirstID, 0, IDs)
	back, err := userNamespace(ids, ids)
	if err != nil {
		return "", err
	}
	defer back.Close()
	return view, bind(changes, view, bindOptions{attributes: readOnly, shift: back})
}

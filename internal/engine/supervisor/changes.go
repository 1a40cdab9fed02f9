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

// writeChanges writes the changes of one layer to w. It fails if the disk has lost a write, since the layer would have
// zeros in place of that data.
func (s *supervisor) writeChanges(ctx context.Context, layer int, w provider.TreeWriter) error {
	if s.interceptor != nil {
		s.interceptor.RejoinLinks()
	}
	synced := make(chan error, 1)
	go func() { synced <- s.syncDisk() }() // overlaps the walk, so that the second sync has little to do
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

// walkLayer writes the upper directories of one layer to w. Layer 0, the root, has one for itself and one for each
// host directory.
func (s *supervisor) walkLayer(ctx context.Context, layer int, w provider.TreeWriter) error {
	if layer > 0 {
		return s.walkOverlay(ctx, mountUpper(layer), new(tree.Walker), w)
	}
	if s.RuntimeKeepsRoot {
		return errors.New("the supervisor does not have the root's changes")
	}
	root := &tree.Walker{Skip: func(path string) bool {
		return slices.Contains(s.hostDirOverlays, "/"+path) || "/"+path == TmpMarker
	}}
	if err := s.walkOverlay(ctx, rootUpper("/"), root, w); err != nil {
		return err
	}
	for _, dir := range s.hostDirOverlays {
		if err := s.walkOverlay(ctx, rootUpper(dir), &tree.Walker{Prefix: dir[1:]}, w); err != nil {
			return err
		}
	}
	return nil
}

// walkOverlay writes the changes in the overlay with the given name to w.
func (s *supervisor) walkOverlay(ctx context.Context, name string, walker *tree.Walker, w provider.TreeWriter) error {
	view, err := s.viewChanges()
	if err != nil {
		return err
	}
	upper := filepath.Join(view, name)
	if _, err := os.Stat(upper); s.OnlyChanges && errors.Is(err, fs.ErrNotExist) {
		return nil // the sandbox ended, or the power was cut, before the guest had written to it
	}
	if !s.Trusted {
		walker.Upper = true
		walker.OwnerMarks = s.OwnerMarks
		return walker.WalkDir(ctx, upper, w)
	}
	return s.walkTrustedOverlay(ctx, name, upper, walker, w)
}

// walkTrustedOverlay is walkOverlay for a [tree.TrustedOverlay], whose upper directory does not hold every change in
// full. The walker also needs the overlay's index, its lower layers and its merged view.
func (s *supervisor) walkTrustedOverlay(
	ctx context.Context, name, upper string, walker *tree.Walker, w provider.TreeWriter,
) error {
	work := filepath.Join(changesDir, name+workSuffix) // not through the view, which has no id for the index's owner
	paths := []string{upper, work}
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
		FromMerged: func(e *provider.Entry) { toGuestIDs(e, uint32(s.FirstID)) },
	}, w)
}

// viewChanges returns a view of changesDir in which the kernel gives owners, ACLs and capabilities as the guest sees
// them. It mounts the view on first use.
func (s *supervisor) viewChanges() (dir string, _ error) {
	if s.FirstID == 0 {
		return changesDir, nil
	}
	const view = "changes.view"
	if _, err := os.Stat(view); err == nil {
		return view, nil
	}
	ids := idRange(s.FirstID, 0, IDs)
	hostToGuest, err := newUserNamespace(ids, ids)
	if err != nil {
		return "", err
	}
	defer hostToGuest.Close()
	return view, bind(changesDir, view, bindOptions{attributes: readOnly, idMap: hostToGuest})
}

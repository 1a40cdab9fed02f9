package persist

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

const (
	// maxLineage bounds the search from a snapshot of a workspace back to its capture.
	maxLineage = 10_000

	// disposableNote is on a snapshot that was taken for a workspace's changes, until a sandbox mounts it.
	// It holds the id of the sandbox that the snapshot is of, if that was running.
	disposableNote = "disposable"
	// maxChangesPerSandbox bounds the disposable snapshots of one sandbox.
	maxChangesPerSandbox = 4
	// maxEndedChanges bounds those of all a namespace's sandboxes that no longer run.
	maxEndedChanges = 32
)

// FindWorkspace returns the checkout that the workspace among some mounts was copied from.
func (n *Namespace) FindWorkspace(ctx context.Context, mounts []description.Mount) (*workspace.Workspace, error) {
	i := slices.IndexFunc(mounts, description.Mount.MayBeWorkspace)
	if i < 0 {
		return nil, fmt.Errorf("%w: the sandbox has no workspace", catalog.ErrNotFound)
	}
	store, err := n.Snapshots()
	if err != nil {
		return nil, err
	}
	id := mounts[i].Snapshot
	for range 1 + maxLineage {
		captured, err := workspace.Open(ctx, store, id)
		if err == nil {
			return captured, nil
		}
		info, _ := store.Get(ctx, id) // one that is gone has no parent
		if info.Parent == "" {
			return nil, err
		}
		id = info.Parent
	}
	return nil, fmt.Errorf("%w: no capture is among the last %d snapshots of %s",
		provider.ErrLimit, maxLineage, description.WorkspaceDir)
}

// SetWorkspace makes id the snapshot from which the workspace's changes count. The mount's files stay as they are.
func (s *Sandbox) SetWorkspace(id snapshot.ID) error {
	i := slices.IndexFunc(s.mounts, func(m *mount) bool { return m.MayBeWorkspace() })
	if i < 0 || s.mounts[i].Snapshot == id {
		return nil
	}
	return s.WithoutTerms(func() error {
		s.mounts[i].Snapshot = id
		s.mounts[i].parent = string(id)
		s.description.Update(func(d *description.Sandbox) {
			d.Settings.Mounts = slices.Clone(d.Settings.Mounts)
			d.Settings.Mounts[i].Snapshot = id
		})
		return s.sync()
	})
}

// SetWorkspace is like [Sandbox.SetWorkspace], unless the changes no longer count from had.
func (p *Paused) SetWorkspace(ctx context.Context, had, next snapshot.ID) error {
	current, err := p.space.FindWorkspace(ctx, p.Settings.Mounts)
	if err != nil || current.Snapshot() != had {
		return err
	}
	if err := p.CheckResumable(); err != nil {
		return err
	}
	p.Settings.Mounts[slices.IndexFunc(p.Settings.Mounts, description.Mount.MayBeWorkspace)].Snapshot = next
	return p.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return t.SetSettings(ctx, p.lock.NameLock, p.Settings) })
}

// A WorkspaceSnapshot is a running sandbox's workspace, without what the guest wrote to files that hold a secret.
type WorkspaceSnapshot struct {
	ID snapshot.ID
	// Withheld lists those files, relative to the workspace. Refusal, if there are any, wraps [errs.ErrSecret].
	Withheld []string
	Refusal  error
}

// SnapshotWorkspace takes a disposable snapshot, which is no part of the directory's lineage.
func (s *Sandbox) SnapshotWorkspace(ctx context.Context) (taken WorkspaceSnapshot, _ error) {
	omit := omissions{} // not nil: a secret that came with the checkout is stored already
	attempt := func(r *saveTx) error {
		manifest, _, err := r.readDirectory(ctx, s.guestFiles, description.WorkspaceDir, nil)
		if err != nil {
			return err
		}
		taken.ID, err = s.space.recordDisposable(r.tx, manifest, s.lease.ID)
		return err
	}
	err := s.WhileFrozen(ctx, func() error {
		for {
			err := s.newSaver().read(ctx, omit, attempt)
			if !omit.addSecrets(err) {
				return err
			}
			if taken.Refusal == nil {
				taken.Refusal, _ = errors.AsType[*secretError](err)
			}
		}
	})
	for name := range omit {
		taken.Withheld = append(taken.Withheld, strings.TrimPrefix(name, description.WorkspaceDir+"/"))
	}
	return taken, err
}

// SnapshotWorkspace takes a disposable snapshot of the workspace in the last save, with the mounts inside it.
func (p *Paused) SnapshotWorkspace(ctx context.Context) (id snapshot.ID, _ error) {
	mounts := p.Settings.Mounts
	first := slices.IndexFunc(mounts, description.Mount.MayBeWorkspace)
	if first < 0 {
		return "", fmt.Errorf("%w: the sandbox has no workspace", catalog.ErrNotFound)
	}
	err := p.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		root, err := p.joinMounts(ctx, t, mounts[first], mounts[first+1:])
		if err != nil {
			return err
		}
		manifest := catalog.Manifest{Kind: provider.Directory, Root: root, Parent: string(mounts[first].Snapshot)}
		id, err = p.space.recordDisposable(t, manifest, "")
		return err
	})
	return id, err
}

// joinMounts returns the saved tree of outer, with those of the later mounts that lie inside it.
func (p *Paused) joinMounts(
	ctx context.Context, t *catalog.Tx, outer description.Mount, later []description.Mount,
) (objects.Ref, error) {
	top, err := p.savedMount(ctx, t, outer)
	if err != nil {
		return objects.Ref{}, err
	}
	for _, m := range later {
		relative, isInside := strings.CutPrefix(m.Path, outer.Path+"/")
		if !isInside {
			continue
		}
		inner, err := p.savedMount(ctx, t, m)
		if err != nil {
			return objects.Ref{}, err
		}
		if top, err = t.Graft(top, relative, inner); err != nil {
			return objects.Ref{}, err
		}
	}
	return t.PutTree(top)
}

// savedMount returns the top of a mount's files: from the sandbox's save, or from its volume's.
func (p *Paused) savedMount(ctx context.Context, t *catalog.Tx, saved description.Mount) (merkle.Node, error) {
	if saved.Volume != "" {
		m := &mount{Mount: saved}
		defer m.release()
		files, err := p.space.findTree(ctx, t, m, nil)
		if err != nil {
			return merkle.Node{}, err
		}
		if files.IsZero() {
			return merkle.Node{}, fmt.Errorf("%w: volume %q", catalog.ErrNotFound, saved.Volume)
		}
		return t.Top(files)
	}
	save, err := t.Load(string(p.Snapshot))
	if err != nil {
		return merkle.Node{}, err
	}
	for _, stored := range save.Mounts {
		if stored.Path == saved.Path {
			return t.Top(stored.Tree)
		}
	}
	return merkle.Node{}, objects.Corrupt("the last save lacks the mount at %s", saved.Path)
}

// recordDisposable adds a snapshot with a disposableNote, and deletes those that are then past the bounds.
func (n *Namespace) recordDisposable(t *catalog.Tx, manifest catalog.Manifest, sandboxID string) (snapshot.ID, error) {
	manifest.Labels = map[string]string{"use": "changes"}
	s, err := t.Record(manifest, nil)
	if err != nil {
		return "", err
	}
	if err := t.SetNote(s.ID, disposableNote, []byte(sandboxID)); err != nil {
		return "", err
	}
	if err := n.pruneDisposable(t); err != nil {
		n.store.opts.Logger.Warn("cannot remove the older snapshots of changes", "error", err)
	}
	return snapshot.ID(s.ID), nil
}

// pruneDisposable deletes the least recently used snapshots that have a disposableNote and are not pinned.
func (n *Namespace) pruneDisposable(t *catalog.Tx) error {
	ids, err := t.Noted(disposableNote)
	if err != nil || len(ids) <= maxChangesPerSandbox {
		return err
	}
	lastUsed := map[string]time.Time{}
	ids = slices.DeleteFunc(ids, func(id string) (isPinned bool) {
		lastUsed[id], isPinned = t.LastUseAndPin(id)
		return isPinned
	})
	slices.SortFunc(ids, func(a, b string) int { return lastUsed[b].Compare(lastUsed[a]) })
	isRunning := map[string]bool{}
	for listed, isOwned := range listingNote.All(n.store.opts.State) {
		isRunning[listed.ID] = isOwned
	}

	var failures []error
	perSandbox, ended := map[string]int{}, 0
	for _, id := range ids {
		note, err := t.Note(id, disposableNote)
		if err != nil {
			continue // the snapshot has just been removed or mounted
		}
		sandboxID := string(note)
		perSandbox[sandboxID]++
		isSurplus := sandboxID != "" && perSandbox[sandboxID] > maxChangesPerSandbox
		if !isSurplus && !isRunning[sandboxID] {
			ended++
			isSurplus = ended > maxEndedChanges
		}
		if !isSurplus {
			continue
		}
		if err := t.Delete(id); !errors.Is(err, catalog.ErrNotFound) {
			failures = append(failures, err)
		}
	}
	failures = append(failures, t.SweepNotes())
	return errors.Join(failures...)
}

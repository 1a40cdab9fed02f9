package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

func (b *box) Changes(ctx context.Context) (_ *workspace.Changes, err error) {
	ctx, done := b.begin(ctx, "changes")
	defer done(&err)
	captured, err := b.Workspace(ctx)
	if err != nil {
		return nil, err
	}
	changes, err := b.liveChanges(ctx, captured)
	if errors.Is(err, ErrDead) || errors.Is(err, ErrNotRecorded) {
		return b.lastChanges(ctx, err)
	}
	return changes, err
}

// liveChanges returns the changes together with ErrSecret if a changed file holds a secret.
func (b *box) liveChanges(ctx context.Context, captured *workspace.Workspace) (*workspace.Changes, error) {
	var refusals []*secretError
	take := func(ctx context.Context, _ SnapshotOptions) (id snapshot.ID, err error) {
		id, refusals, err = b.snapshotWorkspace(ctx)
		return id, err
	}
	after, err := b.passSnapshot(ctx, "changes", SnapshotOptions{Dir: WorkspaceDir}, take)
	if err != nil {
		return nil, fmt.Errorf("take the workspace's changes: %w", err)
	}
	exit := &patchGate{box: b, checkout: captured.Dir(), last: map[string]*receipt{}}
	gate := workspace.Gate{Secrets: b.knownSecrets(ctx).all, Decide: exit.decide, Done: exit.done}
	for _, refusal := range refusals {
		for _, name := range refusal.paths {
			gate.Withheld = append(gate.Withheld, strings.TrimPrefix(name, WorkspaceDir+"/"))
		}
	}
	changes, err := captured.Changes(ctx, after, gate)
	if err != nil || len(refusals) == 0 {
		return changes, err
	}
	for _, f := range changes.Files() {
		if errors.Is(f.Refused, workspace.ErrWithheld) {
			return changes, fmt.Errorf("take the workspace's changes: %w; %.256q is among them", refusals[0], f.Path)
		}
	}
	return changes, nil
}

// snapshotWorkspace stores a frozen sandbox's workspace, but not what the guest wrote to the files
// that hold a secret. The refusals name those. The snapshot is no part of the directory's lineage.
func (b *box) snapshotWorkspace(ctx context.Context) (id snapshot.ID, refusals []*secretError, err error) {
	omit := omissions{} // not nil: a secret that came with the checkout is stored already
	for {
		err = b.reading(ctx, omit, func(r *reading) error {
			m, parent, err := r.directory(ctx, WorkspaceDir, nil)
			if err != nil {
				return err
			}
			m.Parent = *parent
			id, err = b.manager().recordChanges(r.Tx, m, b.info.ID)
			return err
		})
		refusal, isRefusal := errors.AsType[*secretError](err)
		if !isRefusal || !slices.ContainsFunc(refusal.paths, func(name string) bool { return omit[name] == nil }) {
			return id, refusals, err
		}
		refusals = append(refusals, refusal)
		for _, name := range refusal.paths {
			omit[name] = refusal
		}
	}
}

// lastChanges returns the changes of a sandbox that has died of cause, or is about to, from its last save.
func (b *box) lastChanges(ctx context.Context, cause error) (*workspace.Changes, error) {
	if err := b.awaitRelease(ctx); err != nil {
		return nil, errors.Join(cause, err)
	}
	name := b.Info().Name
	if name == "" {
		return nil, cause
	}
	if errors.Is(b.releaseErr, ErrNotSaved) { // a patch must not pass for the whole work
		return nil, fmt.Errorf("%w; %w", cause, b.releaseErr)
	}
	return b.manager().savedChanges(ctx, name, b.knownSecrets(ctx).all)
}

// awaitRelease waits for a sandbox that is ending. It fails if the sandbox is held instead.
func (b *box) awaitRelease(ctx context.Context) error {
	ticker := time.NewTicker(20 * time.Millisecond)
	defer ticker.Stop()
	for b.lifetime.Err() != nil || !b.Info().Held {
		select {
		case <-b.released:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		case <-ticker.C:
		}
	}
	return fmt.Errorf("%w, and is held", ErrNotSaved)
}

const (
	// maxChangesPerSandbox bounds the snapshots that Changes leaves of one sandbox.
	maxChangesPerSandbox = 4
	// maxEndedChanges bounds those of all a namespace's sandboxes that no longer run.
	maxEndedChanges = 32
)

// recordChanges adds a snapshot for Changes, and deletes those that are then past the bounds.
// The source is the id of the sandbox that it is taken from, if that runs.
func (m *Manager) recordChanges(t *catalog.Tx, manifest catalog.Manifest, source string) (snapshot.ID, error) {
	manifest.Labels = map[string]string{"use": "changes"}
	s, err := t.Record(manifest, nil)
	if err != nil {
		return "", err
	}
	if err := t.SetNote(s.ID, disposableNote, []byte(source)); err != nil {
		return "", err
	}
	if err := m.pruneChanges(t); err != nil {
		m.cfg.Logger.Warn("cannot remove the older snapshots of changes", "error", err)
	}
	return snapshot.ID(s.ID), nil
}

// pruneChanges deletes the least recently used snapshots that have a disposableNote and are not pinned.
func (m *Manager) pruneChanges(t *catalog.Tx) error {
	ids, err := t.Noted(disposableNote)
	if err != nil || len(ids) <= maxChangesPerSandbox {
		return err
	}
	lastUsed := map[string]time.Time{}
	ids = slices.DeleteFunc(ids, func(id string) (pinned bool) {
		lastUsed[id], pinned = t.Standing(id)
		return pinned
	})
	slices.SortFunc(ids, func(a, b string) int { return lastUsed[b].Compare(lastUsed[a]) })
	isRunning := map[string]bool{}
	for listed, isOwned := range listingNote.All(m.state) {
		isRunning[listed.ID] = isOwned
	}

	var errs []error
	perSandbox, ended := map[string]int{}, 0
	for _, id := range ids {
		note, err := t.Note(id, disposableNote)
		if err != nil {
			continue // it has just been removed or mounted
		}
		source := string(note)
		perSandbox[source]++
		isSurplus := source != "" && perSandbox[source] > maxChangesPerSandbox
		if !isSurplus && !isRunning[source] {
			ended++
			isSurplus = ended > maxEndedChanges
		}
		if !isSurplus {
			continue
		}
		if err := t.Delete(id); !errors.Is(err, ErrNotFound) {
			errs = append(errs, err)
		}
	}
	return errors.Join(append(errs, t.SweepNotes())...)
}

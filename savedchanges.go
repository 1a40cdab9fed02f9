package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// Changes returns what had been done to the workspace of a sandbox that is not running, as of
// its last save. It starts nothing, and needs neither the image nor the engine. Each file that
// is then written to a patch or applied is decided on, and recorded in that sandbox's log.
// [Listing.Losses] says whether the save lacks anything.
func (m *Manager) Changes(ctx context.Context, name string) (_ *workspace.Changes, err error) {
	ctx, done := m.observe(ctx, "changes")
	defer done(&err)
	if err := catalog.CheckName(name); err != nil {
		return nil, invalid("name", err)
	}
	return m.savedChanges(ctx, name, nil)
}

// savedChanges refuses the files that hold one of the secrets, as a running sandbox's changes do.
func (m *Manager) savedChanges(ctx context.Context, name string, secrets map[string][]string) (*workspace.Changes, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	held, err := m.take(ctx, catalog.Sandbox, name, nil)
	if err != nil {
		return nil, err
	}
	defer held.release()
	head, err := held.Head()
	if err != nil {
		return nil, err
	}
	var had settings
	if err := json.Unmarshal(head.Settings, &had); err != nil {
		return nil, objects.Corrupt("the settings of sandbox %q: %w", name, err)
	}
	i := slices.IndexFunc(had.Mounts, Mount.isWorkspace)
	if i < 0 {
		return nil, fmt.Errorf("workspace %w: sandbox %q has none", ErrNotFound, name)
	}
	mount := had.Mounts[i]
	captured, err := m.findCapture(ctx, mount.Snapshot)
	if err != nil {
		return nil, err
	}
	after, err := m.snapshotSavedWorkspace(ctx, head, had.Mounts[i:])
	if err != nil {
		return nil, fmt.Errorf("take the changes of sandbox %q: %w", name, err)
	}
	exit := &savedPatchGate{manager: m, checkout: captured.Dir(), sandbox: Listing{
		Name: name, Namespace: m.space.name, Log: had.Log, State: Paused, Provider: had.Provider, Image: had.Image,
		Persistence: had.Persistence, Labels: had.Labels, Volumes: volumesOf(had.Mounts),
	}}
	return captured.Changes(ctx, after, workspace.Gate{Secrets: secrets, Decide: exit.decide, Done: exit.done})
}

// snapshotSavedWorkspace makes a directory snapshot of the workspace in a name's last save.
// The first of the mounts is the workspace, and later ones may lie inside it.
func (m *Manager) snapshotSavedWorkspace(ctx context.Context, head catalog.Head, mounts []Mount) (id snapshot.ID, err error) {
	err = m.space.catalog.Do(ctx, func(t *catalog.Tx) error {
		save, err := t.Load(head.Snapshot)
		if err != nil {
			return err
		}
		top, err := m.savedMount(ctx, t, save, mounts[0])
		if err != nil {
			return err
		}
		for _, mount := range mounts[1:] {
			relative, isInside := strings.CutPrefix(mount.Path, WorkspaceDir+"/")
			if !isInside {
				continue
			}
			mounted, err := m.savedMount(ctx, t, save, mount)
			if err != nil {
				return err
			}
			if top, err = t.Graft(top, relative, mounted); err != nil {
				return err
			}
		}
		root, err := t.Plant(top)
		if err != nil {
			return err
		}
		id, err = m.recordChanges(t, catalog.Manifest{Kind: Directory, Root: root, Parent: string(mounts[0].Snapshot)}, "")
		return err
	})
	return id, err
}

// savedMount returns the top of a mount's files: from the sandbox's save, or from its volume's.
func (m *Manager) savedMount(ctx context.Context, t *catalog.Tx, save catalog.Snapshot, saved Mount) (merkle.Node, error) {
	if saved.Volume != "" {
		volume := &mount{Mount: saved}
		defer func() { volume.volume.release() }()
		tree, err := m.findTree(ctx, t, volume, nil)
		if err != nil || tree.IsZero() {
			return merkle.Node{}, cmp.Or(err, fmt.Errorf("volume %q %w", saved.Volume, ErrNotFound))
		}
		return t.Top(tree)
	}
	for _, stored := range save.Mounts {
		if stored.Path == saved.Path {
			return t.Top(stored.Tree)
		}
	}
	return merkle.Node{}, objects.Corrupt("its last save lacks the mount at %s", saved.Path)
}

// A savedPatchGate is a patchGate for a sandbox that is not running. It has the log
// open from the first decision on a patch or an Apply until its outcome.
type savedPatchGate struct {
	manager  *Manager
	sandbox  Listing
	checkout string

	mu  sync.Mutex
	log logWriter
	// last is, for "patch" and for "apply" while they are in progress, the record of their last file.
	last map[string]int64
}

func (g *savedPatchGate) decide(ctx context.Context, op string, f workspace.File, refusal error) error {
	record := audit.Record{Action: patchAction(op, f, g.checkout), Verdict: audit.Allowed}
	var verdict error
	if decide := g.manager.cfg.Decide; refusal == nil && decide != nil {
		refusal = decide(ctx, g.sandbox, record.Action)
		refusal = cmp.Or(context.Cause(ctx), refusal) // an answer that comes too late allows nothing
		if refusal != nil {
			verdict = fmt.Errorf("%s %w: %w", record.Kind, ErrRefused, refusal)
		}
	}
	if refusal != nil {
		record.Verdict, record.Reason = audit.Denied, refusal.Error()
	}
	if err := g.append(ctx, op, record); err != nil {
		return errors.Join(verdict, fmt.Errorf("%w: %w", ErrNotRecorded, err))
	}
	return verdict
}

func (g *savedPatchGate) append(ctx context.Context, op string, record audit.Record) error {
	if g.manager.space.logs == nil {
		return nil
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.log == nil {
		if err := g.openLog(ctx); err != nil {
			return err
		}
	}
	seq, err := g.log.Append(record)
	if _, hasBegun := g.last[op]; !hasBegun {
		g.last[op] = 0
	}
	if err == nil && record.Verdict == audit.Allowed {
		g.last[op] = seq
	}
	return err
}

// openLog begins a new log if the sandbox's own is gone, damaged, or in use because it has been resumed.
func (g *savedPatchGate) openLog(ctx context.Context) error {
	logs := handle.Behind(g.manager.space.logs)
	log, err := opened(logs.Resume(ctx, g.sandbox.Log))
	if err != nil && ctx.Err() == nil {
		g.sandbox.Log = strings.ToLower(rand.Text()[:20])
		log, err = opened(logs.Create(g.sandbox.Log))
	}
	if err != nil {
		return err
	}
	g.log, g.last = log, map[string]int64{}
	run := audit.Run{Name: g.sandbox.Name, Namespace: g.sandbox.Namespace}
	_, _ = log.Note(audit.Record{Action: audit.Action{Kind: audit.Start, Op: "changes"}, Run: run}) // Append then fails too
	return nil
}

func (g *savedPatchGate) done(op string, failure error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.log == nil {
		return
	}
	if seq := g.last[op]; seq > 0 {
		outcome := audit.Record{Action: audit.Action{Kind: audit.Done}, Of: seq}
		if failure != nil {
			outcome.Outcome.Error = failure.Error()
		}
		_, _ = g.log.Note(outcome) // Close reports it
	}
	delete(g.last, op)
	if len(g.last) > 0 {
		return
	}
	if err := g.log.Close("its changes were decided on"); err != nil {
		g.manager.cfg.Logger.Warn("cannot close a sandbox's log", "name", g.sandbox.Name, "error", err)
	}
	g.log = nil
}

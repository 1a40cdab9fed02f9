package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// WorkspaceDir is where [Sandbox.MountWorkspace] puts a checkout. It suits [Spec.Dir].
const WorkspaceDir = "/workspace"

// maxLineage bounds the search from a snapshot of a workspace back to its capture.
const maxLineage = 10_000

func (b *box) MountWorkspace(ctx context.Context, dir string, opts workspace.Options) (_ *workspace.Workspace, err error) {
	ctx, done := b.begin(ctx, "mount-workspace")
	defer done(&err)
	if err := b.takesWork(); err != nil {
		return nil, err
	}
	if dir, err = hostfs.Resolve(dir); err != nil {
		return nil, invalid("workspace", err)
	}
	store, err := b.manager().Snapshots()
	if err := cmp.Or(err, b.manager().checkHidesState(dir)); err != nil {
		return nil, err
	}
	user := b.instance.Info()
	opts.UID, opts.GID = int(user.UID), int(user.GID)
	captured, err := workspace.Capture(ctx, store, dir, opts)
	if err != nil {
		return nil, fmt.Errorf("workspace: %w", err)
	}
	mount := Mount{Path: WorkspaceDir, Snapshot: captured.Snapshot()}
	action := mount.action()
	action.Op, action.Source = "workspace", dir
	if err := b.mountLater(ctx, mount, action); err != nil {
		return nil, err
	}
	return captured, b.inTurn(ctx, Ephemeral, b.ensureDir)
}

func (b *box) Workspace(ctx context.Context) (*workspace.Workspace, error) {
	mounts := b.Info().Mounts
	i := slices.IndexFunc(mounts, Mount.isWorkspace)
	if i < 0 {
		return nil, fmt.Errorf("workspace %w: the sandbox has none", ErrNotFound)
	}
	return b.manager().findCapture(ctx, mounts[i].Snapshot)
}

// findCapture returns the workspace that a directory snapshot is, or descends from.
func (m *Manager) findCapture(ctx context.Context, id snapshot.ID) (*workspace.Workspace, error) {
	store, err := m.Snapshots()
	if err != nil {
		return nil, err
	}
	for steps := 0; ; steps++ {
		captured, err := workspace.Open(ctx, store, id)
		if err == nil {
			return captured, nil
		}
		if steps == maxLineage {
			return nil, fmt.Errorf("%w: no capture is among the last %d snapshots of %s", ErrLimit, maxLineage, WorkspaceDir)
		}
		info, _ := store.Get(ctx, id) // then it has no parent
		if id = info.Parent; id == "" {
			return nil, err
		}
	}
}

// A patchGate takes each file that is to leave a workspace through the gate.
type patchGate struct {
	box      *box
	checkout string

	mu sync.Mutex
	// last is, for "patch" and for "apply", the file whose outcome stands for them all.
	last map[string]*receipt
}

// patchAction describes the leaving of one file, in a "patch" or by an "apply" to the checkout.
func patchAction(op string, f workspace.File, checkout string) audit.Action {
	action := audit.Action{Kind: audit.Patch, Op: op, Path: f.Path, Source: f.OldPath, Change: string(f.Op), SHA256: f.SHA256, Mode: octal(f.Mode)}
	if f.Mode&fs.ModeSymlink != 0 {
		action.Mode = "link"
	}
	if op == "apply" {
		action.Target = checkout
	}
	return action
}

func (g *patchGate) decide(ctx context.Context, op string, f workspace.File, refusal error) error {
	defer g.box.use()()
	action := patchAction(op, f, g.checkout)
	if refusal != nil {
		return g.box.deny(action, refusal.Error())
	}
	if err := g.box.Err(); err != nil {
		return errors.Join(errors.New("take the changes out before the sandbox ends, so that they can be recorded"), err)
	}
	receipt, err := g.box.pass(ctx, action)
	if err == nil {
		g.mu.Lock()
		defer g.mu.Unlock()
		g.last[op] = receipt
	}
	return err
}

func (g *patchGate) done(op string, err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if receipt := g.last[op]; receipt != nil {
		delete(g.last, op)
		receipt.done(audit.Outcome{}, err)
	}
}

// isWorkspace reports whether the mount may be a workspace: only its snapshot's lineage can tell for sure.
func (m Mount) isWorkspace() bool { return m.Path == WorkspaceDir && m.Snapshot != "" }

// disposableNote is on a snapshot that Changes took, until a sandbox mounts it. See pruneChanges.
const disposableNote = "disposable"

package sandbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// WorkspaceDir is where [Sandbox.MountWorkspace] puts a checkout. It suits [Spec.Dir].
const WorkspaceDir = description.WorkspaceDir

func (s *sandbox) MountWorkspace(
	ctx context.Context, dir string, opts workspace.Options,
) (_ *workspace.Workspace, err error) {
	ctx, end := s.begin(ctx, "mount-workspace")
	defer end(&err)
	captured, err := s.capture(ctx, dir, opts)
	if err != nil {
		return nil, err
	}
	if had, err := s.Workspace(ctx); err == nil {
		return s.startTask(ctx, had, captured)
	}
	m := description.Mount{Path: WorkspaceDir, Snapshot: captured.Snapshot()}
	if err := s.mount(ctx, m, workspaceAction(captured)); err != nil {
		return nil, err
	}
	s.beginWork()
	return captured, s.life.Exclusive(ctx, lifecycle.Work, s.persist.EnsureWorkingDir)
}

// capture copies a checkout into the store, for the sandbox's user.
func (s *sandbox) capture(ctx context.Context, dir string, opts workspace.Options) (*workspace.Workspace, error) {
	if err := s.life.Check(lifecycle.Work); err != nil {
		return nil, err
	}
	dir, err := hostfs.Resolve(dir)
	if err != nil {
		return nil, errs.Invalid("workspace", err)
	}
	if err := s.core.checkHostPath(dir); err != nil {
		return nil, err
	}
	store, err := s.manager.Load().Snapshots()
	if err != nil {
		return nil, err
	}
	user := s.actual().Guest
	opts.UID, opts.GID = int(user.UID), int(user.GID)
	captured, err := workspace.Capture(ctx, store, dir, opts)
	if err != nil {
		return nil, fmt.Errorf("copy the workspace: %w", err)
	}
	return captured, nil
}

// workspaceAction is what the gate decides on before a capture reaches the guest.
func workspaceAction(captured *workspace.Workspace) audit.Action {
	action := gate.MountAction(description.Mount{Path: WorkspaceDir, Snapshot: captured.Snapshot()})
	action.Op = "workspace"
	action.Source = captured.Dir()
	return action
}

// beginWork notes that the workspace's changes are from now on a caller's work, and no longer a set-up.
func (s *sandbox) beginWork() {
	if s.life.State().HasCaller() {
		s.description.Update(func(d *description.Sandbox) { d.AwaitsTask = false })
	}
}

// startTask puts next in the place of the workspace that the sandbox was prepared with.
func (s *sandbox) startTask(ctx context.Context, had, next *workspace.Workspace) (*workspace.Workspace, error) {
	if !s.description.Get().AwaitsTask {
		return nil, fmt.Errorf("%w: the sandbox has its own copy of %s; UpdateWorkspace takes in what is new there",
			ErrExists, had.Dir())
	}
	setUp, err := s.liveChanges(ctx, had)
	if setUp == nil {
		return nil, err
	}
	prepared, err := setUp.AsSetUp(ctx)
	if err != nil {
		return nil, err
	}
	return s.takeIn(ctx, next, func() (*workspace.Workspace, error) { return prepared, nil })
}

func (s *sandbox) UpdateWorkspace(ctx context.Context) (_ *workspace.Workspace, err error) {
	ctx, end := s.begin(ctx, "update-workspace")
	defer end(&err)
	had, err := s.Workspace(ctx)
	if err != nil {
		return nil, err
	}
	next, err := s.capture(ctx, had.Dir(), had.Options())
	if err != nil {
		return nil, err
	}
	return s.takeIn(ctx, next, func() (*workspace.Workspace, error) { return s.Workspace(ctx) })
}

// takeIn has the gate decide, and then updates the guest's copy to next, from the workspace that from returns.
func (s *sandbox) takeIn(
	ctx context.Context, next *workspace.Workspace, from func() (*workspace.Workspace, error),
) (updated *workspace.Workspace, _ error) {
	receipt, err := s.gate.Pass(ctx, workspaceAction(next))
	if err != nil {
		return nil, err
	}
	err = s.exclusive(ctx, lifecycle.Work, Directory, func(ctx context.Context) error {
		had, err := from()
		if err != nil {
			return err
		}
		if updated, err = had.Update(ctx, s.instance.Files(""), WorkspaceDir, next); updated == nil {
			return err
		}
		s.beginWork()
		return errors.Join(err, s.persist.SetWorkspace(updated.Snapshot()))
	})
	if err := receipt.Finish(s.life.Explain(err)); err != nil {
		return nil, err
	}
	return updated, nil
}

// countFrom has the workspace's changes count from next, unless they no longer count from had.
func (s *sandbox) countFrom(ctx context.Context, had, next *workspace.Workspace) {
	err := s.exclusive(ctx, lifecycle.Save, Directory, func(ctx context.Context) error {
		if current, err := s.Workspace(ctx); err != nil || current.Snapshot() != had.Snapshot() {
			return err
		}
		s.beginWork()
		return s.persist.SetWorkspace(next.Snapshot())
	})
	s.manager.Load().warnIfNotCounted(err)
}

func (s *sandbox) Workspace(ctx context.Context) (*workspace.Workspace, error) {
	if s.core.open.Err() != nil {
		return nil, errs.ErrManagerClosed
	}
	return s.manager.Load().space.FindWorkspace(ctx, s.description.Get().Settings.Mounts)
}

func (s *sandbox) Changes(ctx context.Context) (_ *workspace.Changes, err error) {
	ctx, end := s.begin(ctx, "changes")
	defer end(&err)
	captured, err := s.Workspace(ctx)
	if err != nil {
		return nil, err
	}
	changes, err := s.liveChanges(ctx, captured)
	if errors.Is(err, ErrDead) || errors.Is(err, ErrNotRecorded) {
		return s.lastChanges(ctx, err)
	}
	return changes, err
}

// liveChanges returns the changes together with ErrSecret if a changed file holds a secret.
func (s *sandbox) liveChanges(ctx context.Context, captured *workspace.Workspace) (*workspace.Changes, error) {
	var after persist.WorkspaceSnapshot
	take := func(ctx context.Context) (_ snapshot.ID, err error) {
		after, err = s.persist.SnapshotWorkspace(ctx)
		return after.ID, err
	}
	if _, err := s.passSnapshot(ctx, "changes", persist.SnapshotOptions{Dir: WorkspaceDir}, take); err != nil {
		return nil, fmt.Errorf("take the workspace's changes: %w", err)
	}
	exit := s.gate.ForWorkspace(ctx, captured.Dir())
	exit.Withheld = after.Withheld
	exit.LacksSecrets = s.description.Get().Settings.HadSecrets && len(s.gate.SecretsInGuest()) == 0
	exit.Applied = func(ctx context.Context, next *workspace.Workspace) { s.countFrom(ctx, captured, next) }
	changes, err := captured.Changes(ctx, after.ID, exit)
	if err != nil || after.Refusal == nil {
		return changes, err
	}
	for _, f := range changes.Files() {
		if errors.Is(f.Refused, workspace.ErrWithheld) {
			return changes, fmt.Errorf("take the workspace's changes: %w; %.256q is among them", after.Refusal, f.Path)
		}
	}
	return changes, nil
}

// lastChanges returns the changes of a sandbox that has died of cause, or is about to, from its last save.
func (s *sandbox) lastChanges(ctx context.Context, cause error) (*workspace.Changes, error) {
	if err := s.awaitRelease(ctx); err != nil {
		return nil, errors.Join(cause, err)
	}
	name := s.description.Get().Name
	if name == "" {
		return nil, cause
	}
	if err := s.life.Wait(); errors.Is(err, ErrNotSaved) { // a patch must not pass for the whole work
		return nil, fmt.Errorf("%w; %w", cause, err)
	}
	_, secrets := s.gate.KnownSecrets(ctx)
	return s.manager.Load().savedChanges(ctx, name, secrets)
}

// Changes returns what had been done to the workspace of a sandbox that is not running, as of
// its last save. It starts nothing, and needs neither the image nor the engine. Each file that
// is then written to a patch or applied is decided on, and recorded in that sandbox's log.
// [Listing.Losses] says whether the save lacks anything.
func (m *Manager) Changes(ctx context.Context, name string) (_ *workspace.Changes, err error) {
	ctx, end := m.telemetry.Begin(ctx, "changes")
	defer end(&err)
	return m.savedChanges(ctx, name, nil)
}

// savedChanges refuses the files that hold one of the secrets, as a running sandbox's changes do.
func (m *Manager) savedChanges(
	ctx context.Context, name string, secrets map[string][]string,
) (*workspace.Changes, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	paused, err := m.space.OpenPaused(ctx, name)
	if err != nil {
		return nil, err
	}
	defer paused.Close()
	captured, err := m.space.FindWorkspace(ctx, paused.Settings.Mounts)
	if err != nil {
		return nil, fmt.Errorf("sandbox %q: %w", name, err)
	}
	after, err := paused.SnapshotWorkspace(ctx)
	if err != nil {
		return nil, fmt.Errorf("take the changes of sandbox %q: %w", name, err)
	}
	exit := &gate.SavedPatchGate{
		Decider: m.decider(), Logs: m.logs, Logger: m.cfg.Logger,
		Sandbox: paused.Settings.Listing(m.space.Name, name), Checkout: captured.Dir(),
	}
	applied := func(ctx context.Context, next *workspace.Workspace) {
		m.warnIfNotCounted(m.countSavedFrom(ctx, name, captured, next))
	}
	return captured.Changes(ctx, after, workspace.Gate{
		Secrets: secrets, LacksSecrets: paused.Settings.HadSecrets && len(secrets) == 0,
		Decide: exit.Decide, Done: exit.Done, Applied: applied,
	})
}

// countSavedFrom is like countFrom, for a sandbox that is not running.
func (m *Manager) countSavedFrom(ctx context.Context, name string, had, next *workspace.Workspace) error {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	paused, err := m.space.OpenPaused(ctx, name)
	if err != nil {
		return err
	}
	defer paused.Close()
	return paused.SetWorkspace(ctx, had.Snapshot(), next.Snapshot())
}

// warnIfNotCounted only logs err, since the applied files are then still listed, which loses nothing.
func (m *Manager) warnIfNotCounted(err error) {
	if err != nil {
		m.cfg.Logger.Warn("cannot count a workspace's changes from the last apply", "error", err)
	}
}

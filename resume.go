package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/snapshot"
)

// A resume and a restart each turn an ended sandbox's description into a spec, and call Manager.start.

// Resume starts a persistent sandbox from its last save, in any process that has the
// same state directory or, with [Config.ShareNames], remote store. It has the spec that it had, under the
// fields of changes that are set or that [Spec.Reset] names. Egress is never stored: it is that of changes.
// Env, Labels, Mounts and Require are added to, and Binds are replaced unless they are nil. From can only
// repeat the snapshot that the sandbox was created from.
//
// If the sandbox runs with no owner, Resume adopts it: see [Spec.Outlive]. Its deadline goes on, unless changes has
// another Lifetime. A change that only a new start can make gives [ErrIncompatible], and leaves the sandbox running.
func (m *Manager) Resume(ctx context.Context, name string, changes Spec) (_ Sandbox, err error) {
	ctx, end := m.telemetry.Begin(ctx, "resume")
	defer end(&err)
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	if changes.Name != "" && changes.Name != name {
		return nil, errs.Invalidf("spec", "sandbox %.80q cannot resume as %.80q", name, changes.Name)
	}
	for {
		s, err := m.adopt(ctx, name, changes)
		if s == nil && err == nil {
			s, err = m.resumePaused(ctx, name, changes, startOptions{})
		}
		if err == nil {
			return s, nil
		}
		// The sandbox's owner may have gone between the two attempts.
		if !errors.Is(err, persist.ErrUnowned) || !m.space.IsWaiting(name) || ctx.Err() != nil {
			return nil, suggestFilesOnly(err)
		}
	}
}

// ResumeWhenFree is like [Manager.Resume], but while the name or one of its volumes is in use it waits, until ctx ends.
// It is for a process that takes the place of another, which has yet to call [Manager.Detach].
func (m *Manager) ResumeWhenFree(ctx context.Context, name string, changes Spec) (Sandbox, error) {
	for pause := time.Millisecond; ; pause = min(2*pause, 50*time.Millisecond) {
		sb, err := m.Resume(ctx, name, changes)
		if !errors.Is(err, ErrInUse) {
			return sb, err
		}
		if !wake.Sleep(ctx, pause) {
			return nil, fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}

func notCreatedFrom(name string, from snapshot.ID) error {
	const format = "sandbox %q exists, and was not created from snapshot %.12s; " +
		"resume it without that and roll it back, or remove it first"
	return errs.Invalidf("spec", format, name, from)
}

// resumePaused starts a sandbox that is not running from its last save. opts has only what is for a group.
func (m *Manager) resumePaused(ctx context.Context, name string, changes Spec, opts startOptions) (*sandbox, error) {
	paused, err := m.space.OpenPaused(ctx, name)
	if err != nil {
		return nil, err
	}
	defer paused.Close()
	if err := paused.CheckResumable(); err != nil {
		return nil, err
	}
	if changes.From != "" && !paused.WasCreatedFrom(ctx, changes.From) {
		return nil, notCreatedFrom(name, changes.From)
	}
	had := paused.Settings
	delete(had.Labels, KeptLabel) // a kept name that is resumed is an ordinary one
	spec, err := resumedSpec(had, changes)
	if err != nil {
		return nil, errs.Invalid("spec", err)
	}
	spec.Name = name
	spec.From = paused.Snapshot

	opts.log = gate.Start{Step: gate.Resume, Log: had.Log, FormerEnv: had.Env}
	opts.previous, opts.resumed = had, had.Mounts
	opts.source, opts.names = persist.OwnSave, paused.Names()
	opts.priority = m.callersPriority()
	s, err := m.start(ctx, spec, opts)
	if errors.Is(err, ErrNotFound) { // from Resume, that would mean that there is no such sandbox
		return nil, objects.Corrupt("sandbox %q: %s", name, errs.Text(err))
	}
	return s, err
}

// resumedSpec returns the settings that a name had as a spec, under the fields of changes that are set or reset.
func resumedSpec(had description.Settings, changes Spec) (Spec, error) {
	spec, reset := changes.clone(), changes.Reset
	spec.Persistence = cmp.Or(spec.Persistence, had.Persistence)
	if spec.Persistence == Directory && had.Persistence > Directory {
		return spec, fmt.Errorf("going from %s to %s persistence would lose files", had.Persistence, spec.Persistence)
	}
	spec.Image = cmp.Or(spec.Image, had.Image)
	if !spec.FilesOnly {
		spec.Image = sameBuild(spec.Image, had.Image)
	}
	spec.Isolation = orInherited(spec.Isolation, had.Isolation, reset, ResetEngine)
	spec.Provider = orInherited(spec.Provider, had.Provider, reset, ResetEngine)
	spec.User = orInherited(spec.User, had.User, reset, ResetUser)
	spec.Dir = orInherited(spec.Dir, had.Dir, reset, ResetDir)
	spec.Lifetime = orInherited(spec.Lifetime, had.Lifetime, reset, ResetLifetime)
	spec.IdleTimeout = orInherited(spec.IdleTimeout, had.IdleTimeout, reset, ResetIdleTimeout)
	spec.Outlive = orInherited(spec.Outlive, had.Outlive, reset, ResetOutlive)
	spec.AllowNewPrivileges = orInherited(spec.AllowNewPrivileges, had.AllowNewPrivileges, reset, ResetNewPrivileges)
	spec.GPUs = orInherited(spec.GPUs, had.GPUs, reset, ResetGPUs)
	spec.Limits = description.LimitsOr(spec.Limits, had.Limits)
	spec.Labels = description.Merged(had.Labels, spec.Labels)
	if reset&ResetEnv == 0 {
		spec.Env = description.Merged(had.Env, spec.Env)
	}
	if reset&ResetEngine == 0 {
		spec.Require = append(spec.Require, had.Require...)
		slices.Sort(spec.Require)
		spec.Require = slices.Compact(spec.Require)
	}
	if spec.Binds == nil {
		spec.Binds = had.Binds
	}
	var err error
	spec.Mounts, err = resumedMounts(had.Mounts, spec.Mounts)
	return spec, err
}

// resumedMounts returns the mounts that a resume adds to its save: the name's volumes, and those asked
// for that are new. To ask again for a mount that the name has must not put it back as it first was.
func resumedMounts(had []description.Mount, asked []Mount) ([]Mount, error) {
	for _, old := range had {
		if i := slices.IndexFunc(asked, func(m Mount) bool { return path.Clean(m.Path) == old.Path }); i >= 0 {
			hasSameSnapshot := strings.HasPrefix(string(old.Snapshot), string(asked[i].Snapshot))
			if asked[i].Volume != old.Volume || !hasSameSnapshot {
				return nil, fmt.Errorf("the sandbox has another mount at %s already", old.Path)
			}
			asked = slices.Delete(asked, i, i+1)
		}
		if old.Volume != "" {
			asked = append(asked, Mount(old))
		}
	}
	return asked, nil
}

func (s *sandbox) Restart(ctx context.Context) (_ Sandbox, err error) {
	ctx, end := s.begin(ctx, "restart")
	defer end(&err)
	switch cause := s.life.Err(); {
	case cause == nil:
		return nil, errs.Invalidf("restart", "the sandbox is running")
	case !errors.Is(cause, ErrDead), errors.Is(cause, ErrExpired), errors.Is(cause, ErrStopped),
		errors.Is(cause, ErrNotRecorded):
		return nil, fmt.Errorf("restart: %w", cause)
	}
	if err := s.awaitRelease(ctx); err != nil {
		return nil, err
	}
	d := s.description.Get()
	if d.Name == "" {
		return nil, errs.Invalidf("restart", "the sandbox kept no files; give it a name, or call Keep while it runs")
	}
	wasKept, keepLevel, keepAtClose := s.persist.Kept()
	next, err := s.startFromLastSave(ctx, d, wasKept)
	if err != nil {
		return nil, fmt.Errorf("restart: %w", suggestFilesOnly(err))
	}
	s.passDeadlineTo(next)
	s.group.replace(s, next)
	if d.Settings.Persistence == Directory {
		next.addLosses("the sandbox kept only its mounts, so all other files are as its image has them")
	}
	if !wasKept {
		return next, nil
	}
	keep := KeepOptions{Filesystem: keepLevel == Filesystem, AtClose: keepAtClose}
	if err := next.replaceKeptName(ctx, d.Name, keep); err != nil {
		const message = "cannot remove a restarted sandbox's kept name"
		s.core.cfg.Logger.WarnContext(ctx, message, "name", d.Name, "error", err)
	}
	return next, nil
}

// startFromLastSave starts the successor of a sandbox that has been released, which d describes.
// If the sandbox was ephemeral until its files were kept, so is the successor.
func (s *sandbox) startFromLastSave(ctx context.Context, d description.Sandbox, wasKept bool) (*sandbox, error) {
	m := s.manager.Load()
	paused, err := m.space.OpenPaused(ctx, d.Name)
	if err != nil {
		return nil, err
	}
	defer paused.Close()
	spec := specOf(d)
	spec.From = paused.Snapshot
	if wasKept {
		spec.Name = ""
		spec.Persistence = Ephemeral
		delete(spec.Labels, KeptLabel)
	}
	return m.start(ctx, spec, startOptions{
		log:       gate.Start{Step: gate.Resume, Log: d.Settings.Log},
		previous:  d.Settings,
		secrets:   s.gate.ForSuccessor(),
		inherited: s.persist.InheritedSecrets(),
		source:    persist.OwnSave,
		names:     paused.Names(),
		group:     s.group,
		links:     s.groupLinks,
		priority:  m.callersPriority(),
	})
}

// replaceKeptName gives an ephemeral sandbox the losses of the kept name that it started from, and a reserved name of
// its own. It then removes the kept name, unless that has remains, which may hold what its last save lacks.
func (s *sandbox) replaceKeptName(ctx context.Context, name string, keep KeepOptions) error {
	m := s.manager.Load()
	kept, err := m.List(ctx, map[string]string{KeptLabel: "true"})
	i := slices.IndexFunc(kept, func(l Listing) bool { return l.Name == name })
	if i < 0 {
		return err
	}
	s.addLosses(kept[i].Losses...)
	if err := s.Keep(ctx, keep); err != nil || kept[i].Unsaved != "" {
		return err
	}
	return m.Remove(ctx, name)
}

// passDeadlineTo gives the deadline of a sandbox that has ended to its successor.
func (s *sandbox) passDeadlineTo(next *sandbox) {
	s.life.PassDeadlineTo(next.life)
	next.persist.RefreshTerms()
}

func (s *sandbox) addLosses(losses ...string) {
	s.description.Update(func(d *description.Sandbox) { d.Losses = slices.Concat(d.Losses, losses) })
}

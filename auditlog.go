package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/provider"
)

var errNoAudit = fmt.Errorf("Config.NoAudit is set: %w", errors.ErrUnsupported)

// A logWriter is an open log, of a type that package audit does not export.
type logWriter interface {
	ID() string
	Append(...audit.Record) (seq int64, _ error)
	Note(...audit.Record) (seq int64, _ error)
	Hide(value string)
	HideSandboxEnv(env map[string]string)
	HideCommandEnv(env map[string]string)
	Guessed() [][]byte
	HideGuessed(values [][]byte)
	Sync() (audit.Head, error)
	MoveTo(*audit.Store) error
	Failed() <-chan struct{}
	Err() error
	Close(reason string) error
	Discard(reason string) error
}

// opened keeps a nil pointer out of the interface.
func opened(log logWriter, err error) (logWriter, error) {
	if err != nil {
		return nil, err
	}
	return log, nil
}

func (s *shared) openLogs() (err error) {
	if s.cfg.NoAudit {
		return nil
	}
	if s.logs, err = audit.Open(filepath.Join(s.state.Path, "audit"), s.cfg.Audit); err != nil {
		return fmt.Errorf("nothing could be recorded: %w", err)
	}
	return nil
}

// Audit returns the store in which this namespace's logs are. [Info.Log] names a sandbox's.
func (m *Manager) Audit() (*audit.Store, error) {
	if m.space.logs == nil {
		return nil, errNoAudit
	}
	return m.space.logs, nil
}

// RemoveLog deletes one of this namespace's logs. It fails with [ErrInUse] while its sandbox runs. A paused
// sandbox whose log is deleted starts a new one when it resumes, which says that the earlier one is lost.
func (m *Manager) RemoveLog(ctx context.Context, id string) error {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	logs, err := m.Audit()
	if err := cmp.Or(err, context.Cause(ctx)); err != nil {
		return err
	}
	return handle.Behind(logs).Remove(id)
}

// hideCommandEnv keeps the secrets among a command's variables out of the log.
func (b *box) hideCommandEnv(env map[string]string) {
	if b.log != nil {
		b.log.HideCommandEnv(env)
	}
}

// guessedSecrets returns what the log masks because of a name or a shape, for a copy of the sandbox to mask too.
func (b *box) guessedSecrets() [][]byte {
	if b.log == nil {
		return nil
	}
	return b.log.Guessed()
}

// hideGuessedSecrets takes the result of another sandbox's guessedSecrets.
func (b *box) hideGuessedSecrets(values [][]byte) {
	if b.log != nil {
		b.log.HideGuessed(values)
	}
}

// openLog goes on with the sandbox's log, or starts one, before anything is decided.
func (b *box) openLog(ctx context.Context, req request, in inheritance) (err error) {
	b.takeInheritance(in, req)
	logs := b.manager().space.logs
	if logs == nil {
		return nil
	}
	var lost error
	if in.step == resumed && handle.Behind(logs).IsFull(in.log) {
		// A paused sandbox's log is never collected, so it must not grow for ever. A new one cites it.
		if in.parent, lost = logs.Head(ctx, in.log); lost != nil && !errors.Is(lost, audit.ErrTampered) {
			return b.explainLog(lost)
		}
	} else if in.step == resumed {
		if b.log, err = b.resumeLog(ctx, in.log); errors.Is(err, audit.ErrNotFound) || errors.Is(err, audit.ErrTampered) {
			lost, err = err, nil // the sandbox's files are not held hostage to it
		}
	}
	if b.log == nil && err == nil {
		b.log, err = opened(handle.Behind(logs).Create(b.info.ID))
	}
	if err != nil {
		return b.explainLog(err)
	}
	b.info.Log = b.log.ID()
	b.log.HideGuessed(in.guessed)
	b.log.HideSandboxEnv(in.formerEnv)
	b.log.HideSandboxEnv(req.Env)
	b.hideAll(in.late)
	b.hideAll(b.seen.byName())
	b.watchSecrets(req.Egress)
	if lost != nil {
		b.remark(audit.Record{Action: audit.Action{Kind: audit.Gap, Op: audit.Lost}, Reason: lost.Error()})
	}
	run := b.describeOwner()
	run.Sandbox, run.Provider, run.Isolation, run.Image, run.Parent = b.info.ID, b.info.Provider, b.info.Isolation.String(), b.info.Image, in.parent
	run.Limits = describeLimits(b.info.Limits, req.Spec)
	b.remark(audit.Record{
		Action: audit.Action{Kind: audit.Start, Op: string(cmp.Or(in.step, created)), Snapshot: string(req.From), Env: slices.Sorted(maps.Keys(req.Env))}, Run: run,
	})
	return nil
}

// syncLogSoon has a boot that takes a while cover the log's first write, which is its slowest.
func (b *box) syncLogSoon() (stop func() bool) {
	return time.AfterFunc(2*time.Millisecond, func() { _, _ = b.head() }).Stop // supervise hears of a failure
}

func (b *box) resumeLog(ctx context.Context, id string) (logWriter, error) {
	if id == "" {
		return nil, fmt.Errorf("the log of its last run was %w, since none was kept", audit.ErrNotFound)
	}
	// An export may hold it for a moment, to close it after a crash.
	for deadline := time.Now().Add(b.shared.cfg.KillGrace); ; time.Sleep(5 * time.Millisecond) {
		log, err := opened(handle.Behind(b.manager().space.logs).Resume(ctx, id))
		if !errors.Is(err, audit.ErrInUse) || ctx.Err() != nil || time.Now().After(deadline) {
			return log, err
		}
	}
}

func (b *box) describeOwner() audit.Run {
	run := audit.Run{Name: b.info.Name, Namespace: b.manager().space.name}
	for _, key := range slices.Sorted(maps.Keys(b.info.Labels)) {
		run.Labels = append(run.Labels, key+"="+b.info.Labels[key])
	}
	return run
}

func describeLimits(l Limits, spec Spec) []string {
	return setOnly(map[string]any{"memory": l.Memory, "cpus": l.CPUs, "processes": l.Processes, "disk": l.Disk, "gpus": spec.GPUs, "newPrivileges": spec.AllowNewPrivileges})
}

// setOnly lists, as KEY=VALUE, the values that are not zero.
func setOnly(values map[string]any) (list []string) {
	for _, key := range slices.Sorted(maps.Keys(values)) {
		if text := fmt.Sprint(values[key]); text != "0" && text != "false" {
			list = append(list, key+"="+text)
		}
	}
	return list
}

func (b *box) remarkReady(learned provider.Info) {
	if b.log != nil {
		b.log.HideSandboxEnv(learned.Env) // which has the image's variables too
	}
	tracing := audit.Tracing(learned.Tracing)
	if tracing == (audit.Tracing{}) {
		tracing = audit.Tracing{Observer: "nobody", Coverage: "none", Detail: "The engine does not report what commands start."}
	}
	b.remark(audit.Record{
		Action: audit.Action{Kind: audit.Ready, Dir: learned.Dir, User: learned.User}, Run: audit.Run{ImageID: learned.ImageID, Tracing: tracing},
	})
}

// remarkClaim follows changeHands.
func (b *box) remarkClaim(env map[string]string) error {
	if b.log == nil {
		return nil
	}
	b.watchSecrets(b.spec.Egress)
	b.log.HideSandboxEnv(env)
	err := b.log.MoveTo(b.manager().space.logs)
	b.remark(audit.Record{Action: audit.Action{Kind: audit.Ready, Op: "claim", Env: slices.Sorted(maps.Keys(env))}, Run: b.describeOwner()})
	return b.explainLog(err)
}

// remarkSetting records a change that the caller has made to the running sandbox.
func (b *box) remarkSetting(op string, run audit.Run) {
	b.remark(audit.Record{Action: audit.Action{Kind: audit.Setting, Op: op}, Run: run})
}

// observer is nil if nothing is recorded, so that the engine need not trace.
func (b *box) observer() func(provider.Sighting) {
	if b.log == nil {
		return nil
	}
	return func(s provider.Sighting) {
		r := audit.Record{Action: audit.Action{Kind: audit.Process, Path: s.Path, Args: s.Args, Dir: s.Dir}, PID: s.PID, ParentPID: s.Parent, Count: s.Count}
		switch s.Kind {
		case provider.Attempted:
			r.Kind = audit.Attempt
		case provider.Missed:
			r.Kind, r.Op, r.Reason = audit.Gap, audit.Unobserved, "the engine could not report every process"
		}
		if s.UID != nil {
			r.User = strconv.FormatUint(uint64(*s.UID), 10)
		}
		b.remark(r)
	}
}

// head covers all that the sandbox has done, for a copy of it to cite.
func (b *box) head() (audit.Head, error) {
	if b.log == nil {
		return audit.Head{}, nil
	}
	head, err := b.log.Sync()
	return head, b.explainLog(err)
}

func (b *box) logFailed() <-chan struct{} {
	if b.log == nil {
		return nil
	}
	return b.log.Failed()
}

func (b *box) closeLog(cause error) error {
	switch {
	case b.log == nil:
		return nil
	case b.isReady.Load():
		return b.explainLog(b.log.Close(cause.Error()))
	}
	return b.explainLog(b.log.Discard(cause.Error()))
}

// recoverLog says in a dead owner's log that it died. Otherwise an export would, later.
func (m *Manager) recoverLog(ctx context.Context, id string) {
	if m.space.logs == nil || id == "" {
		return
	}
	if err := handle.Behind(m.space.logs).Recover(ctx, id); err != nil && ctx.Err() == nil {
		m.cfg.Logger.WarnContext(ctx, "cannot close a dead owner's log", "log", id, "error", err)
	}
}

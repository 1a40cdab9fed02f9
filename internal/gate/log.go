package gate

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/snapshot"
)

// A Step is how a sandbox comes to start, in the log's own words.
type Step string

// The steps.
const (
	Create   Step = "create"
	Resume   Step = "resume"
	Adopt    Step = "adopt"
	Fork     Step = "fork"
	Rollback Step = "rollback"
	Clone    Step = "clone"
)

// A Start is what the first record of a run says beside the sandbox's description.
type Start struct {
	Step Step
	// Snapshot is the one that the run starts from, if any.
	Snapshot snapshot.ID
	// Parent is the head of the log of the sandbox that this one was copied from.
	Parent audit.Head
	// Log is the log that a Resume or an Adopt goes on with.
	Log string
	// FormerEnv holds the variables that a Resume may have replaced. The guest's files may still have their values.
	FormerEnv map[string]string
	// UnownedSince is when the last owner went, in an Adopt.
	UnownedSince time.Time
}

// OpenLog goes on with the sandbox's log, or starts one, and records the start. It comes before any decision.
func (g *Gate) OpenLog(ctx context.Context, logs Logs, start Start) error {
	if logs.store == nil {
		return nil
	}
	d := g.description.Get()
	var lost error
	if start.Step == Resume || start.Step == Adopt {
		err := g.resumeLog(ctx, logs, &start)
		// The sandbox's files must not become unreachable because its log has.
		if errors.Is(err, audit.ErrNotFound) || errors.Is(err, audit.ErrTampered) {
			lost = err
		} else if err != nil {
			return g.explain(err)
		}
	}
	if g.log == nil {
		var err error
		if g.log, err = logs.create(d.ID); err != nil {
			return g.explain(err)
		}
	}
	g.description.Update(func(d *description.Sandbox) { d.Settings.Log = g.log.ID() })

	g.log.HideGuessed(g.suspectedBefore)
	g.log.HideSandboxEnv(start.FormerEnv)
	g.log.HideSandboxEnv(d.Settings.Env)
	g.maskAll(g.givenToCommands())
	g.maskAll(g.seen.byName())
	g.watchSecrets(d.Egress)

	if lost != nil {
		g.note(audit.Record{Action: audit.Action{Kind: audit.Gap, Op: audit.Lost}, Reason: lost.Error()})
	}
	if start.Step == Adopt {
		g.note(unownedGap(start.UnownedSince, time.Now()))
	}
	g.noteStart(d, start)
	return nil
}

// resumeLog sets g.log to the log of the sandbox's last run. A paused sandbox's log is never collected,
// so it must not grow for ever: one that is full becomes start.Parent, for a new log to cite.
func (g *Gate) resumeLog(ctx context.Context, logs Logs, start *Start) (err error) {
	if handle.Value(logs.store).IsFull(start.Log) {
		start.Parent, err = logs.store.Head(ctx, start.Log)
		return err
	}
	g.log, err = logs.resume(ctx, start.Log, g.life.KillGrace())
	return err
}

// SyncSoon syncs the log after 2 ms, so that its first write, which is the slowest, overlaps the engine's boot.
func (g *Gate) SyncSoon() (cancel func() bool) {
	sync := func() { _, _ = g.Head() } // a failure shows on LogFailed
	return time.AfterFunc(2*time.Millisecond, sync).Stop
}

// append makes decisions durable.
func (g *Gate) append(records ...audit.Record) (seq int64, _ error) {
	if g.log == nil {
		return 0, nil
	}
	seq, err := g.log.Append(g.withoutInherited(records...)...)
	return seq, g.explain(err)
}

// note records what decides nothing, and does not wait for the disk.
func (g *Gate) note(r audit.Record) {
	if g.log != nil {
		_, _ = g.log.Note(g.withoutInherited(r)...) // a failure shows on LogFailed
	}
}

// explain turns the log's error into the caller's.
func (g *Gate) explain(err error) error {
	switch {
	case err == nil:
		return nil
	case errors.Is(err, os.ErrClosed) && g.life.HasEnded():
		return context.Cause(g.life.Context())
	}
	return errs.Wrap(errs.ErrNotRecorded, err)
}

// Head covers all that the sandbox has done, for a copy of it to cite.
func (g *Gate) Head() (audit.Head, error) {
	if g.log == nil {
		return audit.Head{}, nil
	}
	head, err := g.log.Sync()
	return head, g.explain(err)
}

// LogFailed is closed if the log can no longer be written. The sandbox must then be stopped, with LogErr.
func (g *Gate) LogFailed() <-chan struct{} {
	if g.log == nil {
		return nil
	}
	return g.log.Failed()
}

// LogErr returns why LogFailed was closed.
func (g *Gate) LogErr() error { return g.explain(g.log.Err()) }

// CloseLog records why the sandbox ended. The log of a sandbox that no caller ever had is discarded.
func (g *Gate) CloseLog(cause error) error {
	switch {
	case g.log == nil:
		return nil
	case g.life.LastLiveState().HasCaller():
		return g.explain(g.log.Close(errs.Text(cause)))
	}
	return g.explain(g.log.Discard(errs.Text(cause)))
}

package gate

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"strings"
	"sync"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/workspace"
)

// Each file that leaves a workspace is decided on. It leaves in one of two operations, "patch" or "apply",
// and the outcome of an operation is recorded as that of its last file.

// patchAction describes one file's leaving, in a patch or by an apply to the checkout.
func patchAction(op string, f workspace.File, checkout string) audit.Action {
	action := audit.Action{
		Kind: audit.Patch, Op: op, Path: f.Path, Source: f.OldPath,
		Change: string(f.Op), SHA256: f.SHA256, Mode: Octal(f.Mode),
	}
	if f.Mode&fs.ModeSymlink != 0 {
		action.Mode = "link"
	}
	if op == "apply" {
		action.Target = checkout
	}
	return action
}

// ForWorkspace returns the gate for the changes of a running sandbox to a checkout.
func (g *Gate) ForWorkspace(ctx context.Context, checkout string) workspace.Gate {
	p := &livePatchGate{gate: g, checkout: checkout, last: map[string]*Receipt{}}
	_, secrets := g.KnownSecrets(ctx)
	return workspace.Gate{Secrets: secrets, Decide: p.decide, Done: p.done}
}

type livePatchGate struct {
	gate     *Gate
	checkout string

	// mu guards last, which has the receipt of each operation's last file.
	mu   sync.Mutex
	last map[string]*Receipt
}

func (p *livePatchGate) decide(ctx context.Context, op string, f workspace.File, refusal error) error {
	defer p.gate.life.Use()()
	action := patchAction(op, f, p.checkout)
	if refusal != nil {
		return p.gate.deny(action, refusal.Error())
	}
	if err := p.gate.life.Check(lifecycle.Save); err != nil {
		return fmt.Errorf("%w; take the changes out before the sandbox ends, so that they can be recorded", err)
	}
	receipt, err := p.gate.Pass(ctx, action)
	if err != nil {
		return err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.last[op] = receipt
	return nil
}

func (p *livePatchGate) done(op string, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if receipt := p.last[op]; receipt != nil {
		delete(p.last, op)
		receipt.Record(audit.Outcome{}, err)
	}
}

// A SavedPatchGate decides on the changes of a sandbox that is not running. It has the
// sandbox's log open from the first decision of an operation until its outcome.
type SavedPatchGate struct {
	// Decider may be nil.
	Decider  Decider
	Logs     Logs
	Logger   *slog.Logger
	Sandbox  description.Listing
	Checkout string

	// mu guards the rest.
	mu  sync.Mutex
	log logWriter
	// newLog, if set, is the id of the log that stands in for the sandbox's own.
	newLog string
	// last has, for each operation in progress, the record of its last allowed file, or zero.
	last map[string]int64
}

// Decide is for [workspace.Gate].
func (p *SavedPatchGate) Decide(ctx context.Context, op string, f workspace.File, refusal error) error {
	record := audit.Record{Action: patchAction(op, f, p.Checkout), Verdict: audit.Allowed}
	var verdict error
	if refusal == nil && p.Decider != nil {
		refusal = p.Decider.ask(ctx, p.Sandbox, record.Action)
		if refusal != nil {
			verdict = refused(record.Action, refusal)
		}
	}
	if refusal != nil {
		record.Verdict = audit.Denied
		record.Reason = refusal.Error()
	}
	if err := p.append(ctx, op, record); err != nil {
		return errors.Join(verdict, errs.Wrap(errs.ErrNotRecorded, err))
	}
	return verdict
}

func (p *SavedPatchGate) append(ctx context.Context, op string, record audit.Record) error {
	if p.Logs.store == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.log == nil {
		if err := p.openLogLocked(ctx); err != nil {
			return err
		}
	}
	if _, hasBegun := p.last[op]; !hasBegun {
		p.last[op] = 0
	}
	seq, err := p.log.Append(record)
	if err == nil && record.Verdict == audit.Allowed {
		p.last[op] = seq
	}
	return err
}

// openLogLocked begins a new log if the sandbox's own is gone, damaged, or in use because the sandbox was resumed.
func (p *SavedPatchGate) openLogLocked(ctx context.Context) error {
	log, err := p.Logs.resume(ctx, cmp.Or(p.newLog, p.Sandbox.Log), 0)
	if err != nil && ctx.Err() == nil {
		p.newLog = strings.ToLower(rand.Text()[:20])
		log, err = p.Logs.create(p.newLog)
	}
	if err != nil {
		return err
	}
	p.log = log
	p.last = map[string]int64{}
	start := audit.Record{
		Action: audit.Action{Kind: audit.Start, Op: "changes"},
		Run:    audit.Run{Name: p.Sandbox.Name, Namespace: p.Sandbox.Namespace},
	}
	_, _ = log.Note(start) // if this fails, so does the Append that follows
	return nil
}

// Done is for [workspace.Gate].
func (p *SavedPatchGate) Done(op string, failure error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.log == nil {
		return
	}
	if seq := p.last[op]; seq > 0 {
		outcome := audit.Record{Action: audit.Action{Kind: audit.Done}, Of: seq}
		if failure != nil {
			outcome.Outcome.Error = failure.Error()
		}
		_, _ = p.log.Note(outcome) // Close reports a failure
	}
	delete(p.last, op)
	if len(p.last) > 0 {
		return
	}
	if err := p.log.Close("its changes were decided on"); err != nil {
		p.Logger.Warn("cannot close a sandbox's log", "name", p.Sandbox.Name, "error", err)
	}
	p.log = nil
}

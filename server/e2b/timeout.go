package e2b

import (
	"context"
	"time"
)

// setTimeoutLocked makes the sandbox time out that long from now. It does not use [sandbox.Sandbox.SetLifetime],
// which always saves: E2B's client chooses whether a timeout deletes the sandbox, or pauses it with or without memory.
func (e *entry) setTimeoutLocked(inst *instance, timeout time.Duration) error {
	err := e.updateLocked(func(r *record) {
		r.Timeout = timeout
		r.EndAt = time.Now().Add(timeout)
	})
	select {
	case inst.rescheduled <- struct{}{}:
	default: // supervise has yet to see an earlier change
	}
	return err
}

// supervise samples an instance's usage and enforces its timeout, until the instance or the server ends.
func (e *entry) supervise(inst *instance) {
	ctx := e.server.lifetime
	samples := time.Tick(sampleInterval)
	var written int64
	for {
		select {
		case <-ctx.Done():
			return
		case <-inst.Done():
			_ = e.refresh(ctx) // fails only if the sandbox has been killed, or the server is ending
			return
		case <-inst.rescheduled:
		case <-samples:
			inst.sample(ctx)
			if inst.disk.Load() > written {
				e.pauseIfOverHardLimit(ctx, inst)
			}
			written = inst.disk.Load()
		case <-time.After(time.Until(e.record.Load().EndAt)):
			_ = e.withLock(ctx, func(current *instance) error { // the manager's events report a failure
				if current != inst {
					return nil
				}
				return e.expireLocked(ctx, inst)
			})
		}
	}
}

// expireLocked kills or pauses a running sandbox, as its client chose, unless its timeout has been extended.
func (e *entry) expireLocked(ctx context.Context, inst *instance) error {
	r := e.record.Load()
	if time.Now().Before(r.EndAt) {
		return nil
	}
	if !r.AutoPause {
		return e.killLocked(context.WithoutCancel(ctx), inst)
	}
	if err := e.pauseLocked(ctx, inst, r.AutoPauseMemory); err == nil {
		return nil
	}
	// Close saves what it can and always ends the sandbox, so a guest cannot stay by making its pause fail.
	err := inst.Close()
	e.releaseLocked(inst)
	return err
}

package e2b

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/sandbox/sandbox"
)

// pauseLocked saves and ends a running sandbox. If the library leaves the sandbox running, pauseLocked
// restores its persistence.
func (e *entry) pauseLocked(ctx context.Context, inst *instance, withMemory bool) error {
	level := inst.Info().Persistence
	switch {
	case level == sandbox.Ephemeral:
		return unsupported("pausing a sandbox on this engine")
	case withMemory && level != sandbox.Memory:
		return unsupported("keeping this template's memory; pause it without")
	case !withMemory && level == sandbox.Memory:
		if err := inst.SetPersistence(ctx, sandbox.Filesystem, ""); err != nil {
			return err
		}
	}
	err := inst.Pause(ctx)
	if inst.Err() == nil {
		restoreErr := inst.SetPersistence(context.WithoutCancel(ctx), level, "")
		return errors.Join(err, restoreErr)
	}
	e.releaseLocked(inst)
	if errors.Is(err, sandbox.ErrNotSaved) && len(e.record.Load().Losses) > 0 {
		return nil // the sandbox is paused, and its losses name what the save left out
	}
	return err
}

// A resumption says how a sandbox is resumed.
type resumption struct {
	// timeout counts from now, unless keepsTimeout is set.
	timeout      time.Duration
	keepsTimeout bool
	withMemory   bool
	// isWake says that a request is waiting for the guest.
	isWake bool
}

// resumeLocked resumes a paused sandbox under its template as that is now, since the operator may allow
// less than at the time of the pause.
func (e *entry) resumeLocked(ctx context.Context, how resumption) error {
	if e.server.isEnding() { // it would take back a sandbox that has just been left to the next server
		return errShuttingDown
	}
	r := e.record.Load()
	t := e.server.templates[r.Template]
	if t == nil {
		return statusError(http.StatusConflict, "the template %q of sandbox %s has been removed", r.Template, r.ID)
	}
	if err := e.server.checkDisk(ctx, e.tenant, hardDiskFactor); err != nil {
		return err
	}
	allowed := e.server.withAllowedHostsOnly(t, r.Network)
	limits := e.server.clampLimits(t, r.Limits)
	limits.Disk = lowerLimit(limits.Disk, r.Limits.Disk)
	limits.Processes = lowerLimit(limits.Processes, r.Limits.Processes)
	mayGainPrivileges := r.MayGainPrivileges && t.spec.AllowNewPrivileges
	policy, err := e.server.policyOf(t, allowed)
	if err != nil {
		return err
	}
	sb, err := e.tenant.manager.Resume(ctx, r.ID, sandbox.Spec{
		Reset: sandbox.ResetNewPrivileges | sandbox.ResetGPUs | sandbox.ResetEnv | sandbox.ResetEngine |
			sandbox.ResetOutlive,
		Isolation: t.spec.Isolation, Provider: t.spec.Provider, Require: t.spec.Require,
		Persistence: t.spec.Persistence, FilesOnly: !how.withMemory, Outlive: t.spec.Outlive,
		Limits: limits, GPUs: t.spec.GPUs, AllowNewPrivileges: mayGainPrivileges,
		Egress: policy, Binds: append([]sandbox.Bind{}, t.spec.Binds...), Env: merged(t.spec.Env, r.Env),
	})
	if errors.Is(err, sandbox.ErrNotFound) { // the operator has removed the save
		unregisterErr := e.unregisterLocked()
		return errors.Join(notFound(r.ID), unregisterErr)
	}
	if err != nil {
		return err
	}
	now := time.Now()
	err = e.updateLocked(func(r *record) {
		if !how.keepsTimeout {
			r.StartedAt, r.Timeout, r.EndAt = now, how.timeout, now.Add(how.timeout)
		}
		r.IsRunning = true
		r.Network = allowed
		r.Limits = limits
		r.MayGainPrivileges = mayGainPrivileges
	})
	if err != nil {
		closeErr := sb.Close()
		return errors.Join(err, closeErr)
	}
	e.tenant.stored.invalidate() // the sandbox's files have been unpacked
	var woken time.Time
	if how.isWake {
		woken = now
	}
	e.attachLocked(sb, woken)
	return nil
}

// lowerLimit returns a template's limit, or the limit that a sandbox had if that was set and is lower.
func lowerLimit[T int | int64](allowed, had T) T {
	if had <= 0 {
		return allowed
	}
	return min(allowed, had)
}

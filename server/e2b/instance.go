package e2b

import (
	"context"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox"
)

// envdPort and interpreterPort are where E2B has its agent and its interpreter. Here the server answers for both.
const envdPort, interpreterPort = 49983, 49999

// isAPIPort reports whether the server answers for a guest's port itself, in place of proxying to it.
func isAPIPort(port int) bool { return port == envdPort || port == interpreterPort }

// An instance is one run of a sandbox, from a creation or a resume until the sandbox ends. It is the library's
// handle, with what the server caches about that run.
type instance struct {
	sandbox.Sandbox
	tenant *tenant
	entry  *entry
	// woken is when a request found the sandbox paused and resumed it, if one did.
	woken time.Time
	// rescheduled tells supervise that the timeout has changed.
	rescheduled chan struct{}
	meter       meter
	accounts    accounts
	commands    commands
	watchers    watchers
	// disk is how much the sandbox had written when it was last measured.
	disk atomic.Int64
	// mayHaveWritten says that the sandbox has served a request since diskUsageOf last measured it.
	mayHaveWritten atomic.Bool
	// contextsMu is held while an interpreter context is started, so that no two requests start the same
	// default context, or pass maxContexts together.
	contextsMu sync.Mutex
}

func (inst *instance) canPause() bool { return inst.Info().Persistence != sandbox.Ephemeral }

func (inst *instance) keepsMemory() bool { return inst.Info().Persistence == sandbox.Memory }

// An instanceHandler serves a request in a running sandbox. It returns an error only if it has written nothing.
type instanceHandler func(http.ResponseWriter, *http.Request, *instance) error

// serve counts an authorized request against limit, and calls handle with the running sandbox.
func (e *entry) serve(
	w http.ResponseWriter, r *http.Request, limit throttle, mayResume bool, handle instanceHandler,
) error {
	leave, err := limit.enter()
	if err != nil {
		return err
	}
	defer leave()
	admit(r)
	inst, err := e.ensureRunning(r.Context(), mayResume)
	if err != nil {
		return err
	}
	defer inst.mayHaveWritten.Store(true)
	return handle(w, r, inst)
}

// ensureRunning returns the running instance. It resumes a paused sandbox only if mayResume is set, and the
// sandbox was created with autoResume or only the last server's end paused it.
func (e *entry) ensureRunning(ctx context.Context, mayResume bool) (*instance, error) {
	if inst := e.instance.Load(); inst != nil && inst.Err() == nil {
		return inst, nil
	}
	r := e.record.Load()
	isInterrupted := r.IsRunning && time.Now().Before(r.EndAt)
	if !mayResume || !r.AutoResume && !isInterrupted {
		return nil, errGone
	}
	var inst *instance
	err := e.withLock(ctx, func(current *instance) error {
		if current == nil { // otherwise another request has resumed the sandbox meanwhile
			if err := e.wakeLocked(ctx); err != nil {
				return err
			}
		}
		inst = e.instance.Load()
		return nil
	})
	if err != nil {
		return nil, e.server.hideHostError(err)
	}
	return inst, nil
}

// wakeLocked resumes a sandbox for a request. One that was running when the last server ended keeps its timeout.
func (e *entry) wakeLocked(ctx context.Context) error {
	r := e.record.Load()
	how := resumption{withMemory: true, isWake: true}
	switch {
	case r.IsRunning && time.Now().Before(r.EndAt):
		how.keepsTimeout = true
	case r.AutoResume:
		how.timeout = min(max(r.Timeout, defaultTimeout), e.server.opts.Limits.Timeout)
	default:
		return errGone // it was paused while this request waited
	}
	return e.resumeLocked(ctx, how)
}

// health serves GET /health, which succeeds for any running sandbox.
func health(w http.ResponseWriter, _ *http.Request, _ *instance) error {
	w.WriteHeader(http.StatusNoContent)
	return nil
}

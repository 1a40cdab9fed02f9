package runc

import (
	"os"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/sys/procwatch"
	"github.com/sandbox/sandbox/provider"
)

// A tracer is the [container.Tracer] that watches the guest's processes from the host, whose kernel they run on.
type tracer struct {
	// mu guards the fields below it, since a guest can end while Begin runs.
	mu       sync.Mutex
	watcher  *procwatch.Watcher
	hasEnded bool
}

// trace is [container.Runtime.Trace].
func trace(*container.Launch) (container.Tracer, error) { return new(tracer), nil }

// traceAdopted is [container.Runtime.TraceAdopted].
func traceAdopted(l *container.Launch, _ *os.File) (container.Tracer, error) {
	if l.Config.Observe == nil {
		return container.NoTracer{}, nil
	}
	return trace(l)
}

func (t *tracer) Begin(s *container.Sandbox) provider.Tracing {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.hasEnded {
		// After a failure the watcher is nil, and the audit log says that nobody watched.
		t.watcher, _ = procwatch.Watch(s.Supervisor.GuestInitPID(), s.Launch.Config.Observe)
	}
	if t.watcher == nil {
		return provider.Tracing{}
	}
	return procwatch.Describe("host", t.watcher.IsSampling())
}

func (t *tracer) End() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.hasEnded = true
	if t.watcher != nil {
		t.watcher.Close()
	}
}

package runc

import (
	"sync"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/sys/procwatch"
	"github.com/sandbox/sandbox/provider"
)

// A tracer watches from the host, whose kernel is the guest's too.
type tracer struct {
	mu       sync.Mutex
	watcher  *procwatch.Watcher
	hasEnded bool
}

func trace(*container.Launch) (container.Tracer, error) { return new(tracer), nil }

func (t *tracer) Begin(g *container.Guest) provider.Tracing {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !t.hasEnded {
		t.watcher, _ = procwatch.Watch(g.Supervisor.GuestInit(), g.Launch.Config.Observe) // then the log says that nobody watched
	}
	if t.watcher == nil {
		return provider.Tracing{}
	}
	return procwatch.Describe("host", t.watcher.IsSampling())
}

func (t *tracer) End() {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.hasEnded = true; t.watcher != nil {
		t.watcher.Close()
	}
}

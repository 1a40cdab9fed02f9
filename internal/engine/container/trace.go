//go:build linux

package container

import "github.com/sandbox/sandbox/provider"

// A Tracer tells [provider.Config.Observe] what starts in a guest.
type Tracer interface {
	// Begin comes once the agent has answered, before any command.
	Begin(*Guest) provider.Tracing
	// End comes once the guest has ended, or failed to start, and waits for the last report.
	End()
}

type noTracer struct{}

func (noTracer) Begin(*Guest) provider.Tracing { return provider.Tracing{} }
func (noTracer) End()                          {}

func (e *engine) tracer(l *Launch) (Tracer, error) {
	if l.Config.Observe == nil {
		return noTracer{}, nil
	}
	return e.runtime.Trace(l)
}

// Info implements [provider.Instance].
func (g *Guest) Info() provider.Info {
	info := g.Instance.Info()
	info.Tracing = g.tracing
	return info
}

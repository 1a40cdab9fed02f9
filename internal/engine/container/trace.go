//go:build linux

package container

import "github.com/sandbox/sandbox/provider"

// A Tracer tells [provider.Config.Observe] which programs start in a guest.
type Tracer interface {
	// Begin is called once the agent has answered, before any command.
	Begin(*Sandbox) provider.Tracing
	// End is called once the guest has ended, or failed to start, and returns after the last report.
	End()
}

// noTracer is the Tracer of a sandbox that nobody observes.
type noTracer struct{}

func (noTracer) Begin(*Sandbox) provider.Tracing { return provider.Tracing{} }
func (noTracer) End()                            {}

// tracer returns the Tracer for l.
func (e *engine) tracer(l *Launch) (Tracer, error) {
	if l.Config.Observe == nil {
		return noTracer{}, nil
	}
	return e.runtime.Trace(l)
}

// Info implements [provider.Instance].
func (s *Sandbox) Info() provider.Info {
	info := s.Instance.Info()
	info.Tracing = s.tracing
	return info
}

//go:build linux

package container

import (
	"syscall"

	"github.com/sandbox/sandbox/provider"
)

// A Tracer tells [provider.Config.Observe] which programs start in a guest.
type Tracer interface {
	// Begin is called once the agent has answered, before any command.
	Begin(*Sandbox) provider.Tracing
	// End is called once the guest has ended, or failed to start, and returns after the last report.
	End()
}

// A StreamTracer is a Tracer whose runtime reports on a connection, which passes from owner to owner.
type StreamTracer interface {
	Tracer
	// Stream returns the connection, or nil if the runtime has made none.
	Stream() syscall.Conn
	// LetGo takes the place of End for a guest that runs on.
	LetGo()
}

// NoTracer is the Tracer of a sandbox that nobody observes.
type NoTracer struct{}

// Begin implements [Tracer].
func (NoTracer) Begin(*Sandbox) provider.Tracing { return provider.Tracing{} }

// End implements [Tracer].
func (NoTracer) End() {}

// tracer returns the Tracer for l.
func (e *engine) tracer(l *Launch) (Tracer, error) {
	if l.Config.Observe == nil {
		return NoTracer{}, nil
	}
	return e.runtime.Trace(l)
}

// Info implements [provider.Instance].
func (s *Sandbox) Info() provider.Info {
	info := s.Instance.Info()
	info.Tracing = s.tracing
	return info
}

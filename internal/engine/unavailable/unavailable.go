// Package unavailable stands in for an engine on a system where it cannot run.
package unavailable

import (
	"context"
	"errors"

	"github.com/sandbox/sandbox/provider"
)

// Provider returns a provider with the given name and isolation, whose probe says that the engine needs Linux.
func Provider(name string, isolation provider.Isolation) provider.Provider {
	return standIn{name, isolation}
}

// A standIn is a [provider.Provider] that can start nothing.
type standIn struct {
	name      string
	isolation provider.Isolation
}

func (s standIn) Name() string                  { return s.name }
func (s standIn) Isolation() provider.Isolation { return s.isolation }

func (standIn) Probe(context.Context, provider.Dirs) (provider.Capabilities, error) {
	obstacle := &provider.Obstacle{Reason: "the engine needs Linux", Remedy: "use a Linux machine, or a WASI image"}
	return provider.Capabilities{}, obstacle
}

func (standIn) Start(context.Context, provider.Config) (provider.Instance, error) {
	return nil, errors.ErrUnsupported
}

func (standIn) Reclaim(context.Context, provider.Dirs) error { return nil }

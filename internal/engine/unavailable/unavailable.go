// Package unavailable stands in for an engine on a system where it cannot run.
package unavailable

import (
	"context"
	"errors"

	"github.com/sandbox/sandbox/provider"
)

// Provider returns one whose probe says that it needs Linux.
func Provider(name string, isolation provider.Isolation) provider.Provider {
	return standIn{name, isolation}
}

type standIn struct {
	name      string
	isolation provider.Isolation
}

func (s standIn) Name() string                  { return s.name }
func (s standIn) Isolation() provider.Isolation { return s.isolation }

func (standIn) Probe(context.Context, provider.Dirs) (provider.Capabilities, error) {
	return provider.Capabilities{}, &provider.Obstacle{Reason: "it needs Linux", Remedy: "use a Linux machine, or a WASI image"}
}

func (standIn) Start(context.Context, provider.Config) (provider.Instance, error) {
	return nil, errors.ErrUnsupported
}

func (standIn) Reclaim(context.Context, provider.Dirs) error { return nil }

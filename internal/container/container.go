// Package container is what runc and gVisor share: everything but the few
// decisions that a [Runtime] makes.
package container

import (
	"context"
	"errors"

	"github.com/sandbox/sandbox/provider"
)

// Options are those that both engines have.
type Options struct {
	Binary       string
	Agent        string
	CgroupParent string
}

// Unavailable returns a provider for a system on which the engine cannot run.
func Unavailable(name string, isolation provider.Isolation) provider.Provider {
	return unavailable{name, isolation}
}

type unavailable struct {
	name      string
	isolation provider.Isolation
}

func (u unavailable) Name() string                  { return u.name }
func (u unavailable) Isolation() provider.Isolation { return u.isolation }

func (unavailable) Probe(context.Context, provider.Dirs) (provider.Capabilities, error) {
	return provider.Capabilities{}, &provider.Obstacle{Reason: "it needs Linux", Remedy: "use a Linux machine, or a WASI image"}
}

func (unavailable) Start(context.Context, provider.Config) (provider.Instance, error) {
	return nil, errors.ErrUnsupported
}

func (unavailable) Reclaim(context.Context, provider.Dirs) error { return nil }

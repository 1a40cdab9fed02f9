package runc

import (
	"context"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// mount is [container.Runtime.Mount]. The supervisor puts the layer straight into the guest.
func mount(ctx context.Context, s *container.Sandbox, m supervisor.Mount) error {
	return s.Supervisor.Mount(ctx, m)
}

// changes is [container.Runtime.Changes]. The supervisor holds every layer.
func changes(ctx context.Context, s *container.Sandbox, layers map[int]provider.TreeWriter) error {
	return s.Supervisor.Changes(ctx, layers)
}

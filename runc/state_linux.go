package runc

import (
	"context"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

func mount(ctx context.Context, g *container.Guest, m supervisor.Mount) error {
	return g.Supervisor.Mount(ctx, m)
}

func changes(ctx context.Context, g *container.Guest, layers map[int]provider.TreeWriter) error {
	return g.Supervisor.Changes(ctx, layers)
}

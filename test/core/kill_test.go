package core_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

// A stubbornGuest is an agent that has been taken over. Its process never exits.
type stubbornGuest struct {
	provider.Processes
	lifetime context.Context

	ignoresStart, ignoresKill, floods bool
	killAnswer                        error
}

func (g *stubbornGuest) stall(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-g.lifetime.Done():
		return context.Cause(g.lifetime)
	}
}

func (g *stubbornGuest) Start(ctx context.Context, _ provider.Command) (provider.ProcessID, provider.Output, error) {
	if g.ignoresStart {
		return 0, nil, g.stall(ctx)
	}
	return 1, g, nil
}

func (g *stubbornGuest) Kill(ctx context.Context, _ provider.ProcessID, _ bool) error {
	if g.ignoresKill {
		return g.stall(ctx)
	}
	return g.killAnswer
}

func (*stubbornGuest) PID() int { return 2 }

func (g *stubbornGuest) Next(ctx context.Context) (provider.Event, error) {
	if g.floods && g.lifetime.Err() == nil {
		return provider.Event{Data: make([]byte, 32<<10)}, nil
	}
	return provider.Event{}, g.stall(ctx)
}

func (*stubbornGuest) Close() error { return nil }

func TestTheHostEnforcesDeadlines(t *testing.T) {
	for name, guest := range map[string]stubbornGuest{
		"ignores the start":          {ignoresStart: true},
		"ignores the kill":           {ignoresKill: true},
		"refuses the kill":           {killAnswer: provider.ErrLimit},
		"says that it killed":        {},
		"says that it had exited":    {killAnswer: provider.ErrNoProcess},
		"says so and keeps printing": {floods: true},
	} {
		for _, by := range []string{"timeout", "context"} {
			t.Run(name+"/"+by, func(t *testing.T) {
				e := newFake(sandbox.MicroVM)
				e.processes = new(guest)
				sb, err := open(t, sandbox.Config{KillGrace: 50 * time.Millisecond}, e).Create(t.Context(),
					sandbox.Spec{Image: "image"})
				require.NoError(t, err)

				ctx, cmd := t.Context(), sandbox.Cmd{Args: []string{"x"}, Timeout: time.Millisecond}
				if by == "context" {
					var cancel context.CancelFunc
					ctx, cancel = context.WithTimeout(ctx, 100*time.Millisecond)
					defer cancel()
					cmd.Timeout = 0
				}
				_, err = sb.Exec(ctx, cmd)
				require.ErrorIs(t, err, sandbox.ErrDead)
				<-sb.Done()
			})
		}
	}
}

func TestABadCommandIsRefused(t *testing.T) {
	sb, err := open(t, sandbox.Config{}, newFake(sandbox.Wasm)).Create(t.Context(), sandbox.Spec{Image: "image"})
	require.NoError(t, err)
	for _, cmd := range []sandbox.Cmd{
		{}, {Args: []string{""}}, {Args: []string{"a", "\x00"}}, {Args: []string{"a"}, Timeout: -1},
		{Args: []string{"a"}, MaxCapture: -1},
	} {
		_, err := sb.Exec(t.Context(), cmd)
		assert.ErrorIs(t, err, sandbox.ErrInvalid)
	}
}

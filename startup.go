package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

type (
	// Startup is what an image says about the program that it is for. Pass its Args to [Sandbox.Start].
	Startup = provider.Startup
	// Health is an image's HEALTHCHECK.
	Health = provider.Health
)

// ErrUnhealthy means that an image's health check has failed for as long as the image allows.
var ErrUnhealthy = errors.New("sandbox: unhealthy")

func cloneStartup(s Startup) Startup {
	s.Entrypoint = slices.Clone(s.Entrypoint)
	s.Cmd = slices.Clone(s.Cmd)
	s.Ports = slices.Clone(s.Ports)
	s.Health.Args = slices.Clone(s.Health.Args)
	return s
}

func (g *guest) WaitForHealth(ctx context.Context) error {
	check := g.actual().Guest.Startup.Health
	if len(check.Args) == 0 {
		return errs.Invalidf("image", "it has no HEALTHCHECK; wait for one of its ports")
	}
	return g.awaitHealth(ctx, check)
}

func (g *guest) awaitHealth(ctx context.Context, check Health) error {
	const dockersTime, dockersRetries, longestPause = 30 * time.Second, 3, time.Second
	interval := cmp.Or(check.Interval, dockersTime)
	deadline := time.Now().Add(check.StartPeriod + time.Duration(cmp.Or(check.Retries, dockersRetries))*interval)
	cmd := Cmd{Args: check.Args, Timeout: cmp.Or(check.Timeout, dockersTime), MaxCapture: 1 << 10, Label: "health check"}
	// The check runs more often than the image asks, since the caller is waiting.
	for pause := 20 * time.Millisecond; ; pause = min(2*pause, longestPause) {
		result, err := g.Exec(ctx, cmd)
		switch {
		case err != nil:
			return fmt.Errorf("the health check: %w", err)
		case result.ExitCode == 0:
			return nil
		case time.Now().After(deadline):
			return fmt.Errorf("%w: the check exited with %d: %q",
				ErrUnhealthy, result.ExitCode, slices.Concat(result.Stdout, result.Stderr))
		case !wake.Sleep(ctx, pause):
			return context.Cause(ctx)
		}
	}
}

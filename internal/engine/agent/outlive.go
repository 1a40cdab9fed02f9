package agent

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// outputGrace is how long an adopter has to attach to a command again, before the command stops waiting for a reader.
const outputGrace = time.Minute

const dismissTimeout = 5 * time.Second

// Outlive is the agent's part of [provider.Outliver.SetTerms].
func (i *Instance) Outlive(ctx context.Context, o wire.Outliving) error {
	if i.version < 2 {
		return fmt.Errorf("%w: the sandbox's memory holds an agent of the first release", errors.ErrUnsupported)
	}
	return i.client.Outlive(ctx, o)
}

// AwaitSuccessors has the agent wait for another host whenever its session ends. Only the first call asks the agent.
func (i *Instance) AwaitSuccessors(ctx context.Context) error {
	if i.awaitsSuccessors.Load() {
		return nil
	}
	if err := i.Outlive(ctx, wire.Outliving{IsOn: true}); err != nil {
		return err
	}
	i.awaitsSuccessors.Store(true)
	return nil
}

// DismissSuccessors undoes AwaitSuccessors, if the agent answers soon.
func (i *Instance) DismissSuccessors() {
	if i.awaitsSuccessors.Swap(false) {
		ctx, cancel := context.WithTimeout(context.Background(), dismissTimeout)
		defer cancel()
		_ = i.Outlive(ctx, wire.Outliving{}) // otherwise the agent gives up by itself, later
	}
}

// withoutTimeouts are the processes of an agent of version 1, which would refuse [provider.Command.Timeout].
type withoutTimeouts struct{ provider.Processes }

func (p withoutTimeouts) Start(ctx context.Context, cmd provider.Command) (provider.ProcessID, provider.Output, error) {
	cmd.Timeout = 0
	return p.Processes.Start(ctx, cmd)
}

// takeOver is the first call to an agent that an earlier host has set up.
func (i *Instance) takeOver(ctx context.Context) error {
	i.awaitsSuccessors.Store(true)
	go func() {
		select {
		case <-i.done:
		case <-time.After(outputGrace):
			_ = i.client.ReleaseOutput(context.Background()) // it fails only when the session has ended
		}
	}()
	return i.client.TakeOver(ctx)
}

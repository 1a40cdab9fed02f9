//go:build linux

package guest

import (
	"context"
	"crypto/rand"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// hostsTurn is how long after a command's timeout the agent leaves the kill to the host, which may still be there.
const hostsTurn = time.Second

// outliving is the state of an agent whose host may be replaced. See [wire.OutlivingAgent].
type outliving struct {
	isOn atomic.Bool
	// restores counts the times that the guest has come from a memory snapshot. A timer from before one is void.
	restores atomic.Int64

	// timers maps the id of each known command that has a timeout to its *time.Timer.
	timers sync.Map

	// The agent's freezeMu guards the rest.

	// renewals counts the calls of Outlive, each of which voids the last one's StopIn.
	renewals int
	// stopped is set while the workload stands still because StopIn has passed.
	stopped *freezeState
}

// Outlive implements [wire.OutlivingAgent].
func (a *agent) Outlive(terms wire.Outliving) {
	o := &a.outliving
	o.isOn.Store(terms.IsOn)
	a.table.HoldOutput(terms.IsOn)

	a.freezeMu.Lock()
	defer a.freezeMu.Unlock()
	o.renewals++
	renewal := o.renewals
	if terms.StopIn > 0 {
		time.AfterFunc(terms.StopIn, func() { a.stopUnlessRenewed(renewal) })
	}
	switch {
	case o.stopped == nil:
	case a.frozen == nil:
		continueWorkload(o.stopped)
	default:
		a.frozen = o.stopped // the freeze took all these processes for ones that the workload had stopped
	}
	o.stopped = nil
}

// stopUnlessRenewed stops the workload, unless Outlive has been called since the given renewal.
func (a *agent) stopUnlessRenewed(renewal int) {
	a.freezeMu.Lock()
	defer a.freezeMu.Unlock()
	o := &a.outliving
	if o.renewals == renewal && a.frozen == nil {
		o.stopped = newFreezeState()
		stopWorkload(o.stopped)
	}
}

// forgetLastHost is for a guest that has come from a memory snapshot, whose new host sets its own terms and timeouts.
func (a *agent) forgetLastHost() {
	a.outliving.restores.Add(1)
	a.Outlive(wire.Outliving{})
}

// TakeOver implements [wire.OutlivingAgent]. The last host may have died during a save.
func (a *agent) TakeOver() error {
	return a.Thaw(wire.Thaw{Now: time.Now().UnixNano(), Seed: []byte(rand.Text())})
}

// ReleaseOutput implements [wire.OutlivingAgent].
func (a *agent) ReleaseOutput() { a.table.ReleaseOutput() }

// timedProcesses are the agent's commands, with [provider.Command.Timeout] applied.
type timedProcesses struct {
	provider.Processes
	agent *agent
}

func (p timedProcesses) Start(ctx context.Context, cmd provider.Command) (provider.ProcessID, provider.Output, error) {
	id, output, err := p.Processes.Start(ctx, cmd)
	if err == nil && cmd.Timeout > 0 {
		p.agent.killAfter(id, cmd.Timeout+hostsTurn, p.agent.outliving.restores.Load())
	}
	return id, output, err
}

func (p timedProcesses) Forget(ctx context.Context, id provider.ProcessID) error {
	if err := p.Processes.Forget(ctx, id); err != nil {
		return err
	}
	if timer, ok := p.agent.outliving.timers.LoadAndDelete(id); ok {
		timer.(*time.Timer).Stop()
	}
	return nil
}

// killAfter kills a command for its timeout, unless the count of restores has changed. It waits for a thaw, since a
// frozen guest may be about to learn of a restore.
func (a *agent) killAfter(id provider.ProcessID, timeout time.Duration, restores int64) {
	timer := time.AfterFunc(timeout, func() {
		defer a.outliving.timers.Delete(id)
		ctx := context.Background()
		_ = a.barrier.run(ctx, func() error { return nil }) // ctx never ends
		if a.outliving.restores.Load() == restores {
			_ = a.table.Kill(ctx, id, true) // the command has usually exited
		}
	})
	a.outliving.timers.Store(id, timer)
}

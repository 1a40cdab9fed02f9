// Package agent is the host's side of the program that runs as the first process of
// every Linux guest. Package provider/agent is the part of it that other modules get.
package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/procwatch"
	"github.com/sandbox/sandbox/provider"
)

// Options describe the guest behind a stream.
type Options struct {
	// Info is reported by the instance. Its User and Dir, with Env, are the
	// defaults for commands and files.
	Info provider.Info
	Env  map[string]string
	// Limits are shown to the workload. The engine must enforce them itself.
	Limits provider.Limits
	// Remove lists files that the engine needed, and the workload should not see.
	Remove []string
	// Restored says that the guest comes, frozen, from a memory snapshot.
	Restored bool
	// FindHoles is for a guest's kernel that does not say where a file's holes are.
	FindHoles bool
	// Prepare, if set, is called before the agent looks at the guest's users and directories.
	Prepare func(context.Context, *Instance) error

	// Stop ends the guest, whatever it does, and waits for it. It is called
	// once, when the stream has ended or Connect fails. If the guest had died
	// already, Stop returns what it knows of the cause.
	Stop func() error
	// OOMKills, if set, counts the processes killed for lack of memory so far.
	OOMKills func() int
	// Observe, if set, is told what the agent sees start. It is for an engine that cannot see that itself.
	Observe func(provider.Sighting)
}

// An Instance is a [provider.Instance], a [provider.Dialer] and a [provider.Networker].
type Instance struct {
	info      provider.Info
	client    *wire.Client
	outbound  *wire.Outbound
	processes provider.Processes
	findHoles bool
	restored  atomic.Bool // until the first thaw
	closed    atomic.Bool
	// observing is held while the agent's sightings are passed on.
	observing sync.Mutex
	done      chan struct{}
	err       error // set before done is closed
}

// Connect waits for the agent on conn and prepares the guest for commands. It
// owns conn, even if it fails.
func Connect(ctx context.Context, conn io.ReadWriteCloser, opts Options) (*Instance, error) {
	outbound := new(wire.Outbound)
	session, version, err := mux.Connect(ctx, conn, wire.Version, outbound.Handle)
	if err != nil {
		if cause := opts.Stop(); cause != nil && ctx.Err() == nil {
			return nil, cause
		}
		return nil, fmt.Errorf("the agent did not answer: %w", err)
	}
	inst := &Instance{info: opts.Info, outbound: outbound, findHoles: opts.FindHoles, done: make(chan struct{})}
	inst.restored.Store(opts.Restored)
	inst.client = &wire.Client{Session: session, Lost: func() error {
		<-inst.done
		return inst.err
	}}
	inst.processes = inst.client.Processes()
	if opts.OOMKills != nil {
		inst.processes = newOOMMarker(inst.processes, opts.OOMKills)
	}
	go inst.stopWhenLost(opts.Stop)

	if err = wire.CheckVersion(version); err != nil && opts.Restored {
		err = fmt.Errorf("%w: %w", provider.ErrIncompatible, err)
	} else if err == nil && opts.Prepare != nil {
		err = opts.Prepare(ctx, inst)
	}
	if err == nil {
		var ids wire.IDs
		ids, err = inst.client.Setup(ctx, wire.Setup{
			Env: opts.Env, User: opts.Info.User, Dir: opts.Info.Dir, Remove: opts.Remove, Restored: opts.Restored,
			Processes: opts.Limits.Processes, CPUs: int(math.Ceil(opts.Limits.CPUs)),
		})
		inst.info.UID, inst.info.GID = ids.UID, ids.GID
	}
	if err != nil {
		inst.Close()
		return nil, err
	}
	if opts.Observe != nil {
		inst.observe(ctx, opts.Observe)
	}
	return inst, nil
}

// observe leaves Info without a Tracing if the agent cannot.
func (i *Instance) observe(ctx context.Context, report func(provider.Sighting)) {
	follow, isSampling, err := i.client.Observe(ctx)
	if err != nil {
		return
	}
	i.info.Tracing = procwatch.Describe("agent", isSampling)
	i.observing.Lock()
	go func() {
		defer i.observing.Unlock()
		if follow(report); i.client.Session.Err() == nil {
			report(provider.Sighting{Kind: provider.Missed})
		}
	}()
}

var errClosed = errors.New("it was closed")

func (i *Instance) stopWhenLost(stop func() error) {
	session := i.client.Session
	<-session.Done()
	cause, known := session.Err(), stop()
	switch {
	case i.closed.Load(), errors.Is(cause, mux.ErrProtocol):
	case known != nil:
		cause = known
	default:
		cause = errors.New("its agent has gone")
	}
	i.observing.Lock()
	defer i.observing.Unlock()
	i.err = fmt.Errorf("%w: %w", provider.ErrDead, cause)
	close(i.done)
}

// Info implements [provider.Instance].
func (i *Instance) Info() provider.Info { return i.info }

// Processes implements [provider.Instance].
func (i *Instance) Processes() provider.Processes { return i.processes }

// Files implements [provider.Instance].
func (i *Instance) Files(user string) provider.Files { return i.client.Files(user) }

// Dial implements [provider.Dialer].
func (i *Instance) Dial(ctx context.Context, port int) (net.Conn, error) {
	return i.client.Dial(ctx, port)
}

var hostRoots = sync.OnceValue(cabundle.System)

// OpenEgress implements [provider.Networker]. The agent needs /dev/net/tun and CAP_NET_ADMIN.
func (i *Instance) OpenEgress(ctx context.Context, gateway provider.Gateway) error {
	i.outbound.Gateway.Store(&gateway)
	return i.client.OpenEgress(ctx, wire.Trust{Authority: gateway.Authority, Roots: hostRoots()})
}

// Shed has the agent kill the process that holds the most memory. It is for an
// engine whose kernel does not do that itself.
func (i *Instance) Shed(ctx context.Context) error { return i.client.Shed(ctx) }

// Limit is the agent's part of [provider.Resizer]: it shows the workload its new
// limits and, in a guest that has its own cgroups, sets them.
func (i *Instance) Limit(ctx context.Context, limits provider.Limits) error {
	return i.client.Limit(ctx, limits)
}

// DiskUsage is the agent's part of [provider.Meter].
func (i *Instance) DiskUsage(ctx context.Context) (int64, error) { return i.client.DiskUsage(ctx) }

// Measure implements [provider.RemoteMeter], for a guest that can measure itself.
func (i *Instance) Measure(ctx context.Context) (provider.Usage, error) { return i.client.Usage(ctx) }

// Done implements [provider.Instance].
func (i *Instance) Done() <-chan struct{} { return i.done }

// Err implements [provider.Instance].
func (i *Instance) Err() error {
	select {
	case <-i.done:
		return i.err
	default:
		return nil
	}
}

// Close implements [provider.Instance].
func (i *Instance) Close() error {
	if i.client.Session.Err() == nil {
		i.closed.Store(true)
		i.client.Session.Fail(errClosed)
	}
	<-i.done
	return nil
}

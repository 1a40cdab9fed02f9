// Package agent is the host's side of the agent, which is the first process of every Linux guest. [Locate] finds or
// builds the agent's binary, and [Connect] turns a stream to a running agent into most of a [provider.Instance].
// Package provider/agent is the part of this package that other modules can use.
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
	// LimitsView says how the guest gets [provider.VisibleLimits].
	LimitsView LimitsView
	// Sockets is for a new guest that shares the host's kernel and has binds.
	Sockets *wire.SocketRules
	// WatchedBinds are the binds of a new guest for which Announce will be called.
	WatchedBinds []string
	// SignalResizes is as in [wire.Setup].
	SignalResizes bool
	// Remove lists files that the engine needed, and the workload should not see.
	Remove []string
	// Restored says that the guest comes, frozen, from a memory snapshot.
	Restored bool
	// Adopted says that the guest has been set up by an earlier host, whose place this one takes. Info is then as that
	// host reported it.
	Adopted bool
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
	// Observe, if set, is told what the agent sees start. It is for an engine that cannot watch from outside.
	Observe func(provider.Sighting)
}

// A LimitsView says who mounts the files in which the agent shows a guest's limits.
type LimitsView int

const (
	// NoLimitsView is for a guest in which nobody can mount.
	NoLimitsView LimitsView = iota
	// MountedByAgent needs an agent that has CAP_SYS_ADMIN.
	MountedByAgent
	// MountedByEngine leaves it to the engine to call [stub.CoverLimits] in the guest, once Connect has returned.
	MountedByEngine
)

// An Instance is a guest that runs the agent. It is a [provider.Instance], a [provider.Dialer] and a
// [provider.Networker].
type Instance struct {
	info provider.Info
	// version is that of the agent's protocol. The agent in a memory snapshot may be an older release's.
	version   uint16
	client    *wire.Client
	outbound  *wire.Outbound
	processes provider.Processes
	findHoles bool
	// restored says that the guest comes from a memory snapshot, and has not been thawed yet.
	restored         atomic.Bool
	awaitsSuccessors atomic.Bool
	// closed says that the session ended because Close was called.
	closed atomic.Bool
	// observing is held while the agent's sightings are passed on, so that none is reported after done is closed.
	observing sync.Mutex
	done      chan struct{}
	err       error // set before done is closed
}

// Connect waits for the agent on conn and prepares the guest for commands. It owns conn, even if it fails.
func Connect(ctx context.Context, conn io.ReadWriteCloser, opts Options) (*Instance, error) {
	outbound := new(wire.Outbound)
	session, version, err := mux.Connect(ctx, conn, wire.Version, outbound.Handle)
	if err != nil {
		cause := opts.Stop()
		if cause != nil && ctx.Err() == nil {
			return nil, cause
		}
		return nil, fmt.Errorf("the agent did not answer: %w", err)
	}
	inst := &Instance{
		info: opts.Info, version: version, outbound: outbound, findHoles: opts.FindHoles, done: make(chan struct{}),
	}
	inst.restored.Store(opts.Restored)
	inst.client = &wire.Client{Session: session, Lost: func() error {
		<-inst.done
		return inst.err
	}}
	inst.processes = inst.client.Processes()
	if version < 2 {
		inst.processes = withoutTimeouts{inst.processes}
	}
	if opts.OOMKills != nil {
		inst.processes = newOOMMarker(inst.processes, opts.OOMKills)
	}
	go inst.stopWhenLost(opts.Stop)

	if err := inst.setUp(ctx, opts); err != nil {
		inst.Close()
		return nil, err
	}
	if opts.Observe != nil {
		inst.observe(ctx, opts.Observe)
	}
	return inst, nil
}

// setUp checks the version of the agent's protocol, and makes the first calls.
func (i *Instance) setUp(ctx context.Context, opts Options) error {
	if err := wire.CheckVersion(i.version); err != nil {
		if opts.Restored {
			return fmt.Errorf("%w: %w", provider.ErrIncompatible, err)
		}
		return err
	}
	if opts.Adopted {
		return i.takeOver(ctx)
	}
	if opts.Prepare != nil {
		if err := opts.Prepare(ctx, i); err != nil {
			return err
		}
	}
	setup := wire.Setup{
		Env: opts.Env, User: opts.Info.User, Dir: opts.Info.Dir, Remove: opts.Remove, Restored: opts.Restored,
		Processes: opts.Limits.Processes, CPUs: int(math.Ceil(opts.Limits.CPUs)),
		Sockets: opts.Sockets, WatchedBinds: opts.WatchedBinds, SignalResizes: opts.SignalResizes,
	}
	if opts.LimitsView != NoLimitsView && i.version >= 2 {
		setup.Show = &wire.ShownLimits{Limits: opts.Limits, AgentMounts: opts.LimitsView == MountedByAgent}
	}
	ids, err := i.client.Setup(ctx, setup)
	if err != nil {
		return err
	}
	i.info.UID, i.info.GID = ids.UID, ids.GID
	return nil
}

// observe starts passing the agent's sightings to report. If the agent cannot observe, Info.Tracing stays empty.
func (i *Instance) observe(ctx context.Context, report func(provider.Sighting)) {
	follow, isSampling, err := i.client.Observe(ctx)
	if err != nil {
		return
	}
	i.info.Tracing = procwatch.Describe("agent", isSampling)
	i.observing.Lock()
	go func() {
		defer i.observing.Unlock()
		follow(report)
		if i.client.Session.Err() == nil { // the guest runs on, unobserved
			report(provider.Sighting{Kind: provider.Missed})
		}
	}()
}

var errClosed = errors.New("the sandbox was closed")

// stopWhenLost waits for the session to end, stops the guest, and records why the instance is dead.
func (i *Instance) stopWhenLost(stop func() error) {
	session := i.client.Session
	<-session.Done()
	sessionErr := session.Err()
	engineErr := stop()
	var cause error
	switch {
	case i.closed.Load(), errors.Is(sessionErr, mux.ErrProtocol): // the host ended the session
		cause = sessionErr
	case engineErr != nil:
		cause = engineErr
	default:
		cause = errors.New("the agent has gone")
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

// hostRoots returns the host's root certificates, for an image that has none.
var hostRoots = sync.OnceValue(cabundle.System)

// OpenEgress implements [provider.Networker]. The agent needs /dev/net/tun and CAP_NET_ADMIN.
func (i *Instance) OpenEgress(ctx context.Context, gateway provider.Gateway) error {
	i.outbound.Gateway.Store(&gateway)
	trust := wire.Trust{Authority: gateway.Authority, Roots: hostRoots()}
	if i.version >= 2 {
		trust.Sandbox = gateway.Sandbox
	}
	return i.client.OpenEgress(ctx, trust)
}

// ReportRefusals implements [provider.RefusalReporter]. An agent of version 1 reports nothing.
func (i *Instance) ReportRefusals(ctx context.Context, report func(provider.Destination)) error {
	if i.version < 2 {
		return nil
	}
	i.outbound.Refuse(report)
	return i.client.OpenEgress(ctx, wire.Trust{})
}

// KillLargest has the agent kill the process that holds the most memory. It is for an
// engine whose kernel does not do that itself.
func (i *Instance) KillLargest(ctx context.Context) error { return i.client.KillLargest(ctx) }

// Limit is the agent's part of [provider.Resizer]: it shows the workload its new
// limits and, in a guest that has its own cgroups, sets them.
func (i *Instance) Limit(ctx context.Context, limits provider.Limits) error {
	return i.client.Limit(ctx, limits)
}

// Announce tells watchers in a gVisor guest that the host has changed names, which are relative to a bind. An agent of
// version 1 tells nobody.
func (i *Instance) Announce(ctx context.Context, bind string, names []string) error {
	if i.version < 2 {
		return nil
	}
	return i.client.Announce(ctx, bind, names)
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

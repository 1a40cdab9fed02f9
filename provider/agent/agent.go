// Package agent connects a provider to the program that runs as the first
// process of every Linux guest. An engine starts the binary that [Locate] finds,
// as process 1 with the argument "serve", and gives [Connect] a byte stream to its
// standard input and output. Processes, files, ports and egress then work as they
// do on every other engine.
//
// The agent is not trusted. One that breaks the protocol loses its sandbox.
package agent

import (
	"context"
	"io"
	"net"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/provider"
)

// Locate returns the path of the agent's binary. It takes the first of: path,
// if that is not empty; a file named sandbox-agent beside the running program,
// or on PATH; and one that it builds into cacheDir with the Go toolchain, from
// the version of this module that the running program uses.
func Locate(ctx context.Context, path, cacheDir string) (string, error) {
	return agent.Locate(ctx, path, cacheDir)
}

// Options describe the guest behind a stream. Only Stop is required.
type Options struct {
	// Info is reported by the instance. Its User and Dir, with Env, are the
	// defaults for commands and files.
	Info provider.Info
	Env  map[string]string
	// Limits are shown to the workload. The engine must enforce them itself.
	Limits provider.Limits
	// Restored says that the guest comes, frozen, from a memory snapshot.
	Restored bool

	// Stop ends the guest, whatever it does, and waits for it. It is called
	// once, when the stream has ended or Connect fails. If the guest had died
	// already, Stop returns what it knows of the cause.
	Stop func() error
	// OOMKills, if set, counts the processes killed for lack of memory so far.
	OOMKills func() int
	// Observe, if set, is told what the agent sees start. Pass on [provider.Config.Observe],
	// unless the engine can see that itself.
	Observe func(provider.Sighting)
}

// An Instance is a [provider.Instance], a [provider.Dialer] and a [provider.Networker]. To
// make a [provider.Saver], embed it and add Mount and Changes.
type Instance struct{ guest *agent.Instance }

// Connect waits for the agent on conn and prepares the guest for commands. It
// owns conn, even if it fails.
func Connect(ctx context.Context, conn io.ReadWriteCloser, opts Options) (*Instance, error) {
	guest, err := agent.Connect(ctx, conn, agent.Options{
		Info: opts.Info, Env: opts.Env, Limits: opts.Limits, Restored: opts.Restored, Stop: opts.Stop, OOMKills: opts.OOMKills, Observe: opts.Observe,
	})
	if err != nil {
		return nil, err
	}
	return &Instance{guest}, nil
}

// Info implements [provider.Instance].
func (i *Instance) Info() provider.Info { return i.guest.Info() }

// Processes implements [provider.Instance].
func (i *Instance) Processes() provider.Processes { return i.guest.Processes() }

// Files implements [provider.Instance].
func (i *Instance) Files(user string) provider.Files { return i.guest.Files(user) }

// Done implements [provider.Instance].
func (i *Instance) Done() <-chan struct{} { return i.guest.Done() }

// Err implements [provider.Instance].
func (i *Instance) Err() error { return i.guest.Err() }

// Close implements [provider.Instance].
func (i *Instance) Close() error { return i.guest.Close() }

// Dial implements [provider.Dialer].
func (i *Instance) Dial(ctx context.Context, port int) (net.Conn, error) {
	return i.guest.Dial(ctx, port)
}

// OpenEgress implements [provider.Networker]. The agent needs /dev/net/tun and CAP_NET_ADMIN.
func (i *Instance) OpenEgress(ctx context.Context, gateway provider.Gateway) error {
	return i.guest.OpenEgress(ctx, gateway)
}

// Freeze is a part of [provider.Saver].
func (i *Instance) Freeze(ctx context.Context) error { return i.guest.Freeze(ctx) }

// Thaw is a part of [provider.Saver].
func (i *Instance) Thaw(ctx context.Context) error { return i.guest.Thaw(ctx) }

// Walk is a part of [provider.Saver].
func (i *Instance) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	return i.guest.Walk(ctx, dir, skip, w)
}

// Chown is a part of [provider.Saver].
func (i *Instance) Chown(ctx context.Context, files []provider.Entry) error {
	return i.guest.Chown(ctx, files)
}

// DiskUsage is a part of [provider.Meter].
func (i *Instance) DiskUsage(ctx context.Context) (int64, error) { return i.guest.DiskUsage(ctx) }

// ShowLimits tells the workload of its new limits, for a [provider.Resizer].
func (i *Instance) ShowLimits(ctx context.Context, limits provider.Limits) error {
	return i.guest.Limit(ctx, limits)
}

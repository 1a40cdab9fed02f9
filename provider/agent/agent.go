// Package agent connects a provider to the program that runs as the first
// process of every Linux guest. An engine starts the binary that [Locate] finds,
// as process 1 with the argument "serve", and gives [Connect] a byte stream to its
// standard input and output. Processes, files, ports and egress then work as they
// do on every other engine.
//
// The agent is not trusted. If the agent breaks the protocol, its sandbox is ended.
package agent

import (
	"context"
	"io"
	"net"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/provider"
)

// Locate returns the path of the agent's binary. A path that is not empty is used as given. Otherwise Locate looks
// for a file named sandbox-agent beside the running program, and then on PATH. If there is none, Locate builds the
// agent into cacheDir with the Go toolchain, from the version of this module that the running program uses.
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

	// Stop ends the guest, whatever the guest does, and waits until it has ended. Stop is called once, when the stream
	// has ended or Connect fails. If the guest had died already, Stop returns what is known of the cause.
	Stop func() error
	// OOMKills, if set, counts the processes killed for lack of memory so far.
	OOMKills func() int
	// Observe, if set, is called for the programs that the agent sees start. Pass on
	// [provider.Config.Observe], unless the engine can observe programs itself.
	Observe func(provider.Sighting)
}

// An Instance is a [provider.Instance], a [provider.Dialer] and a [provider.Networker]. To
// make a [provider.Saver], embed it and add Mount and Changes.
type Instance struct{ inner *agent.Instance }

// Connect waits for the agent on conn and prepares the guest for commands. Connect takes over conn, even if it
// returns an error.
func Connect(ctx context.Context, conn io.ReadWriteCloser, opts Options) (*Instance, error) {
	inner, err := agent.Connect(ctx, conn, agent.Options{
		Info:     opts.Info,
		Env:      opts.Env,
		Limits:   opts.Limits,
		Restored: opts.Restored,
		Stop:     opts.Stop,
		OOMKills: opts.OOMKills,
		Observe:  opts.Observe,
	})
	if err != nil {
		return nil, err
	}
	return &Instance{inner}, nil
}

// Info implements [provider.Instance].
func (i *Instance) Info() provider.Info { return i.inner.Info() }

// Processes implements [provider.Instance].
func (i *Instance) Processes() provider.Processes { return i.inner.Processes() }

// Files implements [provider.Instance].
func (i *Instance) Files(user string) provider.Files { return i.inner.Files(user) }

// Done implements [provider.Instance].
func (i *Instance) Done() <-chan struct{} { return i.inner.Done() }

// Err implements [provider.Instance].
func (i *Instance) Err() error { return i.inner.Err() }

// Close implements [provider.Instance].
func (i *Instance) Close() error { return i.inner.Close() }

// Dial implements [provider.Dialer].
func (i *Instance) Dial(ctx context.Context, port int) (net.Conn, error) {
	return i.inner.Dial(ctx, port)
}

// OpenEgress implements [provider.Networker]. The agent needs /dev/net/tun and CAP_NET_ADMIN.
func (i *Instance) OpenEgress(ctx context.Context, gateway provider.Gateway) error {
	return i.inner.OpenEgress(ctx, gateway)
}

// ReportRefusals implements [provider.RefusalReporter].
func (i *Instance) ReportRefusals(ctx context.Context, report func(provider.Destination)) error {
	return i.inner.ReportRefusals(ctx, report)
}

// Freeze is a part of [provider.Saver].
func (i *Instance) Freeze(ctx context.Context) error { return i.inner.Freeze(ctx) }

// Thaw is a part of [provider.Saver].
func (i *Instance) Thaw(ctx context.Context) error { return i.inner.Thaw(ctx) }

// Walk is a part of [provider.Saver].
func (i *Instance) Walk(ctx context.Context, dir string, skip []string, w provider.TreeWriter) error {
	return i.inner.Walk(ctx, dir, skip, w)
}

// Chown is a part of [provider.Saver].
func (i *Instance) Chown(ctx context.Context, files []provider.Entry) error {
	return i.inner.Chown(ctx, files)
}

// DiskUsage is a part of [provider.Meter].
func (i *Instance) DiskUsage(ctx context.Context) (int64, error) { return i.inner.DiskUsage(ctx) }

// ShowLimits tells the workload of its new limits, for a [provider.Resizer].
func (i *Instance) ShowLimits(ctx context.Context, limits provider.Limits) error {
	return i.inner.Limit(ctx, limits)
}

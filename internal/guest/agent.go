//go:build linux

// Package guest is the agent: the first process of every Linux sandbox. It runs commands and file operations for the
// host, and reaps orphans. Only cmd/sandbox-agent links this package and the packages below it.
//
// These terms are used throughout:
//
//   - The host is the program that owns the sandbox. It makes calls to the agent with package wire.
//   - A command is a process that the host starts. Its tag marks it and all its descendants; see tag.go.
//   - The workload is every process in the guest other than the agent.
//   - A layer is a tree of files whose changes can be saved. Layer 0 is the root, and each mount is a later one.
//   - A guest is frozen while its workload is stopped for a snapshot, and is thawed afterwards.
//
// The agent protects itself from the workload so that accidents stay small, but the host does not depend on that.
package guest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/guest/copies"
	"github.com/sandbox/sandbox/internal/guest/netcap"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/proctable"
	"github.com/sandbox/sandbox/internal/sys/procwatch"
	"github.com/sandbox/sandbox/provider"
)

// Options give the agent the jobs that a container runtime would otherwise do. The zero value suits a container.
type Options struct {
	// Cgroup, if set, is the cgroup v2 directory in which commands start, and which limits the workload.
	Cgroup *os.File
	// CommandCgroup, if set, is a child of Cgroup in which commands start instead.
	CommandCgroup *os.File
	// NoNewPrivileges keeps commands from gaining privileges through setuid programs and file capabilities.
	NoNewPrivileges bool
	// Containers leaves the workload's root the capabilities that a container engine needs, which put the agent within
	// its reach. It is only for a guest whose kernel is not the host's.
	Containers bool
	// OwnKernel says that the guest has its own kernel, whose clock and random numbers the agent resets at a thaw.
	OwnKernel bool
	// Layers, if set, are overlays that the guest mounts itself.
	Layers Layers
	// Disk, if set, is where the guest's own kernel keeps its changes. It needs Cgroup.
	Disk Disk
	// Copies, if set, keeps the layers of a guest that cannot mount overlays.
	Copies *copies.Layers
	// OpenTUN, if set, replaces [netcap.OpenDevice] for an agent that lacks CAP_NET_ADMIN.
	OpenTUN func() (*os.File, error)
	// Gauge, if set, measures the guest from inside.
	Gauge Gauge
	// KillAbove, if set, is the number of unreclaimable bytes on Gauge above which the largest process is killed.
	KillAbove int64
	// Reconnect, if set, waits for another connection when the host's has ended and another host may follow.
	Reconnect func() (io.ReadWriter, error)
}

// An agent serves the host's calls. It implements [wire.Agent].
type agent struct {
	opts     Options
	forker   *forker
	table    *proctable.Table
	defaults atomic.Pointer[defaults]
	shown    atomic.Pointer[shownLimits] // nil unless the host has asked for that
	network  network
	// bindDevices maps the path of each watched bind to its device, a uint64.
	bindDevices sync.Map
	barrier     freezeBarrier
	outliving   outliving
	shells      shells

	// freezeMu guards frozen, and is held by whoever stops or continues the whole workload.
	freezeMu sync.Mutex
	frozen   *freezeState // nil unless the guest is frozen
}

// defaults apply to each command and file operation that does not override them. The host sets them with Setup.
// A stored value is never changed, only replaced.
type defaults struct {
	env          map[string]string
	user         identity
	dir          string
	maxProcesses int
	// forContainers is [Options.Containers].
	forContainers bool
}

// Serve answers the host's calls on conn until conn ends. From then on it reaps every child of the calling process.
func Serve(conn io.ReadWriter, opts Options) error {
	forker, err := newForker(opts)
	if err != nil {
		return err
	}
	if err := protectSelf(); err != nil {
		return err
	}
	a := &agent{opts: opts, forker: forker}
	a.table = proctable.New(a.spawn)
	a.defaults.Store(&defaults{dir: "/"})
	a.network.openTUN = opts.OpenTUN
	if opts.OpenTUN == nil {
		a.network.openTUN = netcap.OpenDevice
	}
	if opts.Gauge != nil && opts.KillAbove > 0 {
		killLargest := func() { _ = a.KillLargest() } // if that fails, the kernel enforces its own limit
		go forker.memoryWatch.Run(nil, opts.Gauge.Unreclaimable, killLargest)
	}
	if opts.Cgroup != nil {
		go a.killWhenThrashing()
	}
	served := withDisk(a, opts.Disk)
	err = wire.Serve(conn, served)
	for opts.Reconnect != nil && a.outliving.isOn.Load() {
		if conn, err = opts.Reconnect(); err != nil {
			return err
		}
		err = wire.Serve(conn, served)
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

// Setup is the host's first call. It stores the defaults, and returns the ids of the default user.
func (a *agent) Setup(setup wire.Setup) (wire.IDs, error) {
	if setup.Restored {
		stub.ReleaseAddresses()
		a.forgetLastHost()
	}
	for _, name := range setup.Remove {
		if err := os.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return wire.IDs{}, err
		}
	}
	user, err := lookUpUser(setup.User)
	if err != nil {
		return wire.IDs{}, err
	}
	if err := ensureDir(setup.Dir, user); err != nil {
		return wire.IDs{}, fmt.Errorf("working directory %q: %w", setup.Dir, fileops.Cause(err))
	}
	if err := a.forker.confineToCPUs(setup.CPUs); err != nil {
		return wire.IDs{}, err
	}
	a.forker.signalResizes.Store(setup.SignalResizes)
	if err := a.noteBinds(setup.WatchedBinds); err != nil {
		return wire.IDs{}, err
	}
	if setup.Sockets != nil {
		if err := a.forker.onThread(func() error { return keepFromHostSockets(setup.Sockets.Allowed) }); err != nil {
			return wire.IDs{}, err
		}
	}
	if err := a.forker.limitProcesses(setup.Processes); err != nil {
		return wire.IDs{}, err
	}
	if setup.Show != nil {
		if err := a.startShowingLimits(*setup.Show); err != nil {
			return wire.IDs{}, err
		}
	}
	a.defaults.Store(&defaults{
		env: setup.Env, user: user, dir: setup.Dir, maxProcesses: setup.Processes, forContainers: a.opts.Containers,
	})
	return wire.IDs{UID: uint32(user.uid), GID: uint32(user.gid)}, nil
}

// ensureDir creates dir, owned by user, if it is missing.
func ensureDir(dir string, user identity) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.Chown(dir, user.uid, user.gid)
}

// resolveUser looks up the user that a call names. An empty name means the default user.
func (d *defaults) resolveUser(name string) (identity, error) {
	if name == "" {
		return d.user, nil
	}
	return lookUpUser(name)
}

// Observe reports each program that starts in the guest, until the returned watch is closed.
func (a *agent) Observe(report func(provider.Sighting)) (wire.Watch, error) {
	return procwatch.Watch(os.Getpid(), report)
}

// Processes returns the table of commands.
func (a *agent) Processes() provider.Processes { return timedProcesses{a.table, a} }

// Files returns the guest's files as the named user sees them. Changes wait for a thaw until ctx ends.
func (a *agent) Files(ctx context.Context, name string) (provider.Files, error) {
	d := a.defaults.Load()
	user, err := d.resolveUser(name)
	if err != nil {
		return nil, err
	}
	change := func(act func() error) error {
		return a.barrier.run(ctx, func() error { return user.do(act) })
	}
	return files{fileops.Files{FS: userFS{user, change}, Dir: d.dir}, user}, nil
}

// Dial connects to a TCP port on the guest's loopback interface.
func (a *agent) Dial(ctx context.Context, port int) (wire.HalfCloser, error) {
	dial := func(addr netip.Addr) (*net.TCPConn, error) {
		return new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, uint16(port)))
	}
	conn, err := dial(netip.AddrFrom4([4]byte{127, 0, 0, 1}))
	if err == nil {
		return conn, nil
	}
	// A server that listens on "localhost" may have taken only the IPv6 address.
	if conn, err := dial(netip.IPv6Loopback()); err == nil {
		return conn, nil
	}
	if failure, ok := errors.AsType[*os.SyscallError](err); ok {
		err = failure.Err
	}
	return nil, err
}

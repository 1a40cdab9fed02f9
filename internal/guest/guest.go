//go:build linux

// Package guest is the agent: the first process of every Linux sandbox. It runs
// commands and file operations for the host, and reaps orphans.
//
// It guards itself against the workload so that accidents stay small, but the
// host does not depend on that.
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

// Options are for a guest in which no runtime has done these things.
type Options struct {
	// Cgroup, if set, is a directory of cgroup v2 that limits the workload.
	Cgroup          *os.File
	NoNewPrivileges bool
	// OwnKernel says that the clock and the generator of random numbers are the agent's to keep right.
	OwnKernel bool
	Layers    Layers
	// Disk, if set, is where the guest's own kernel keeps its changes. It needs Cgroup.
	Disk Disk
	// Copies is for a guest that has no overlays.
	Copies *copies.Layers
	// OpenTUN, if set, has another process do what needs CAP_NET_ADMIN.
	OpenTUN func() (*os.File, error)
	// ShedAbove, if set, is the reading of Gauge past which the largest process is killed.
	Gauge     Gauge
	ShedAbove int64
}

// Serve answers the host on conn until that ends.
func Serve(conn io.ReadWriter, opts Options) error {
	forker, err := newForker(opts)
	if err != nil {
		return err
	}
	if err := protectSelf(); err != nil {
		return err
	}
	g := &guest{opts: opts, forker: forker}
	g.table = proctable.New(g.spawn)
	g.defaults.Store(&defaults{dir: "/"})
	if g.network.openTUN = opts.OpenTUN; opts.OpenTUN == nil {
		g.network.openTUN = netcap.OpenTUN
	}
	if opts.Gauge != nil && opts.ShedAbove > 0 {
		go forker.watch.Run(nil, opts.Gauge.Unreclaimable, func() { _ = g.Shed() }) // if it does not help, the kernel will
	}
	if opts.Cgroup != nil {
		go g.endThrashing()
	}
	if err := wire.Serve(conn, withDisk(g, opts.Disk)); !errors.Is(err, io.EOF) {
		return err
	}
	return nil
}

type guest struct {
	opts     Options
	forker   *forker
	table    *proctable.Table
	defaults atomic.Pointer[defaults]
	network  network

	gate     gate
	freezing sync.Mutex
	frozen   *freeze
}

// defaults is what the host's Setup decided.
type defaults struct {
	env       map[string]string
	user      identity
	dir       string
	processes int
}

func (g *guest) Setup(setup wire.Setup) (ids wire.IDs, _ error) {
	if setup.Restored {
		stub.ReleaseAddresses()
	}
	for _, name := range setup.Remove {
		if err := os.Remove(name); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return ids, err
		}
	}
	user, err := lookUpUser(setup.User)
	if err != nil {
		return ids, err
	}
	if err := ensureDir(setup.Dir, user); err != nil {
		return ids, fmt.Errorf("working directory %q: %w", setup.Dir, fileops.Cause(err))
	}
	if err := g.forker.showCPUs(setup.CPUs); err != nil {
		return ids, err
	}
	g.defaults.Store(&defaults{env: setup.Env, user: user, dir: setup.Dir, processes: setup.Processes})
	return wire.IDs{UID: uint32(user.uid), GID: uint32(user.gid)}, nil
}

// ensureDir creates a missing working directory for its user.
func ensureDir(dir string, user identity) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return err
	}
	return os.Chown(dir, user.uid, user.gid)
}

func (d *defaults) userOr(name string) (identity, error) {
	if name == "" {
		return d.user, nil
	}
	return lookUpUser(name)
}

func (g *guest) Observe(report func(provider.Sighting)) (wire.Watch, error) {
	return procwatch.Watch(os.Getpid(), report)
}

func (g *guest) Processes() provider.Processes { return g.table }

func (g *guest) Files(ctx context.Context, name string) (provider.Files, error) {
	d := g.defaults.Load()
	user, err := d.userOr(name)
	if err != nil {
		return nil, err
	}
	change := func(act func() error) error { return g.gate.pass(ctx, func() error { return user.do(act) }) }
	return files{fileops.Files{FS: userFS{user, change}, Dir: d.dir}, user}, nil
}

func (g *guest) Dial(ctx context.Context, port int) (wire.HalfCloser, error) {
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

//go:build linux

package guest

import (
	"context"
	"maps"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/netcap"
	"github.com/sandbox/sandbox/internal/guest/trust"
	"github.com/sandbox/sandbox/internal/proto/wire"
)

// trustDir is on a tmpfs, so it is in no snapshot of files.
const trustDir = "/dev/.sandbox-trust"

// A network outlives the host's session, since a restored guest gets a new one.
type network struct {
	openTUN func() (*os.File, error)

	mu      sync.Mutex
	capture *netcap.Capture // nil until there is a gateway
	host    wire.Connector
}

func (n *network) connect(ctx context.Context, host string, port int) (wire.HalfCloser, error) {
	n.mu.Lock()
	connect := n.host
	n.mu.Unlock()
	return connect(ctx, host, port)
}

func (n *network) open(host wire.Connector) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.host = host; n.capture != nil {
		return n.capture.Start()
	}
	capture := netcap.New(n.openTUN, n.connect)
	if err := capture.Start(); err != nil {
		return err
	}
	n.capture = capture
	return nil
}

func (n *network) current() *netcap.Capture {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.capture
}

func (n *network) restore() error {
	if capture := n.current(); capture != nil {
		return capture.Start()
	}
	return nil
}

func (g *guest) PrepareDump() error {
	if capture := g.network.current(); capture != nil {
		capture.Stop()
	}
	return unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0) // CRIU cannot otherwise read an agent that it has restored
}

func (g *guest) OpenEgress(t wire.Trust, connect wire.Connector) error {
	d := *g.defaults.Load()
	variables, err := trust.Install(trustDir, t.Authority, t.Roots, d.env)
	if err != nil {
		return err
	}
	if err := g.network.open(connect); err != nil {
		return err
	}
	env := map[string]string{}
	maps.Copy(env, d.env)
	maps.Copy(env, variables)
	d.env = env
	g.defaults.Store(&d)
	return nil
}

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
	"github.com/sandbox/sandbox/internal/proto/cabundle"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/proto/wire"
)

// A network passes the guest's outbound connections to the host. It outlives a session with the host, since a guest
// that is restored from memory gets a new session.
type network struct {
	openTUN func() (*os.File, error)

	// mu guards capture and host.
	mu      sync.Mutex
	capture *netcap.Capture // nil until the host has opened egress
	host    wire.Host       // belongs to the latest session
}

func (n *network) currentHost() wire.Host {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.host
}

// Connect implements [wire.Host].
func (n *network) Connect(ctx context.Context, host string, port int) (wire.HalfCloser, error) {
	return n.currentHost().Connect(ctx, host, port)
}

// LookUp implements [wire.Host].
func (n *network) LookUp(ctx context.Context, recordType, name string) (wire.Records, error) {
	return n.currentHost().LookUp(ctx, recordType, name)
}

// open sends new connections to host, and starts the capture unless that is running.
func (n *network) open(host wire.Host) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.host = host
	if n.capture != nil {
		return n.capture.Start()
	}
	capture := netcap.New(n.openTUN, n)
	if err := capture.Start(); err != nil {
		return err
	}
	n.capture = capture
	return nil
}

func (n *network) currentCapture() *netcap.Capture {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.capture
}

// restart starts a capture that PrepareDump has stopped.
func (n *network) restart() error {
	if capture := n.currentCapture(); capture != nil {
		return capture.Start()
	}
	return nil
}

// PrepareDump makes a frozen guest one that CRIU, or an older gVisor, can dump. Thaw undoes that.
func (a *agent) PrepareDump() error {
	if capture := a.network.currentCapture(); capture != nil {
		capture.Stop()
	}
	return unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0) // CRIU cannot otherwise read an agent that it has restored
}

// OpenEgress starts passing outbound connections to host, and makes programs trust the gateway's authority.
func (a *agent) OpenEgress(t wire.Trust, host wire.Host) error {
	if err := a.network.open(host); err != nil || len(t.Authority) == 0 {
		return err
	}
	authority, err := cabundle.NewAuthority(t.Authority, t.Sandbox)
	if err != nil {
		return err
	}
	d := *a.defaults.Load()
	variables, err := trust.Install(trust.Options{
		Authority: authority, Roots: t.Roots, Env: d.env, Dir: stub.TrustDir, IsOriginal: a.barrier.isBeforeAnyChange,
	})
	if err != nil {
		return err
	}
	env := map[string]string{}
	maps.Copy(env, d.env)
	maps.Copy(env, variables)
	d.env = env
	a.defaults.Store(&d)
	return nil
}

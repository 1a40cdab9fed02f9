//go:build linux

package guest

import (
	"maps"

	"github.com/sandbox/sandbox/internal/netcap"
	"github.com/sandbox/sandbox/internal/trust"
	"github.com/sandbox/sandbox/internal/wire"
)

// trustDir is on a tmpfs, so it is in no snapshot.
const trustDir = "/dev/.sandbox-trust"

func (g *guest) OpenEgress(t wire.Trust, connect wire.Connector) error {
	d := *g.defaults.Load()
	variables, err := trust.Install(trustDir, t.Authority, t.Roots, d.env)
	if err != nil {
		return err
	}
	if err := netcap.Start(connect); err != nil {
		return err
	}
	env := map[string]string{}
	maps.Copy(env, d.env)
	maps.Copy(env, variables)
	d.env = env
	g.defaults.Store(&d)
	return nil
}

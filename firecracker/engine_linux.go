package firecracker

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/cgroup"
	"github.com/sandbox/sandbox/internal/disk"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/image"
	"github.com/sandbox/sandbox/internal/kernel"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/provider/agent"
)

type engine struct {
	opts Options

	mu    sync.Mutex
	hosts map[string]*host // by cache directory
}

// A host is what a probe found.
type host struct {
	Options  // with its defaults filled in
	bootable kernel.Bootable
	cgroups  cgroup.Parent
}

func newProvider(opts Options) provider.Provider {
	return &engine{opts: opts, hosts: map[string]*host{}}
}

func (*engine) Name() string                  { return name }
func (*engine) Isolation() provider.Isolation { return provider.MicroVM }

// Reclaim has only cgroups to remove. The jail is in the supervisor's tmpfs.
func (*engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	return cgroup.Reclaim(ctx, dirs.Work)
}

func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	e.mu.Lock()
	h := e.hosts[cfg.Dirs.Cache]
	e.mu.Unlock()
	if h == nil {
		return nil, errors.New("the provider has not been probed")
	}
	m, err := h.prepareMachine(ctx, cfg)
	if err != nil {
		return nil, err
	}
	return h.boot(ctx, cfg, m)
}

// prepareMachine makes everything that does not depend on the monitor.
func (h *host) prepareMachine(ctx context.Context, cfg provider.Config) (*machine, error) {
	img, err := image.Prepare(ctx, cfg)
	if err != nil {
		return nil, err
	}
	packer := disk.Packer{CacheDir: cfg.Dirs.Cache, Agent: h.Agent, Privileged: hostfs.Privileged()}
	var layers []disk.Layers
	if img.Mutable {
		layers, err = packer.FromDir(ctx, img.Layers[0])
	} else {
		layers, err = packer.FromLayers(ctx, img.Layers)
	}
	if err != nil {
		return nil, err
	}
	m, err := newMachine(ctx, cfg, layers, h.KernelArgs)
	if err != nil {
		return nil, err
	}
	m.agent = agent.Options{
		Info: provider.Info{
			ImageID: img.ID, User: cmp.Or(cfg.User, img.User), Dir: cmp.Or(cfg.Dir, img.Dir, "/"),
			Caveats: slices.Clone(img.Caveats),
		},
		Env: map[string]string{},
	}
	maps.Copy(m.agent.Env, img.Env)
	maps.Copy(m.agent.Env, cfg.Env)
	return m, nil
}

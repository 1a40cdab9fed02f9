package firecracker

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"sync"

	"github.com/sandbox/sandbox/internal/cgroup"
	"github.com/sandbox/sandbox/internal/disk"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/image"
	"github.com/sandbox/sandbox/internal/kernel"
	"github.com/sandbox/sandbox/internal/needs"
	"github.com/sandbox/sandbox/internal/supervisor"
	"github.com/sandbox/sandbox/provider"
)

type engine struct {
	opts Options

	mu    sync.Mutex
	hosts map[string]*host // by cache directory
}

// A host is what a probe found.
type host struct {
	Options     // with its defaults filled in
	bootable    kernel.Bootable
	cgroups     cgroup.Parent
	versionText string
}

func newProvider(opts Options) provider.Provider {
	return &engine{opts: opts, hosts: map[string]*host{}}
}

func (*engine) Name() string                  { return name }
func (*engine) Isolation() provider.Isolation { return provider.MicroVM }

func (*engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	return supervisor.Reclaim(ctx, dirs.Work)
}

func (e *engine) probed(dirs provider.Dirs) (*host, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if h := e.hosts[dirs.Cache]; h != nil {
		return h, nil
	}
	return nil, errors.New("the provider has not been probed")
}

func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	h, err := e.probed(cfg.Dirs)
	if err != nil {
		return nil, err
	}
	m, err := h.prepareMachine(ctx, cfg)
	if err != nil {
		return nil, err
	}
	running, err := h.boot(ctx, cfg, m)
	if err != nil {
		return nil, err
	}
	return running, nil
}

// prepareMachine makes everything that does not depend on the monitor.
func (h *host) prepareMachine(ctx context.Context, cfg provider.Config) (*machine, error) {
	img, err := image.Prepare(ctx, cfg)
	if err != nil {
		return nil, err
	}
	packer := disk.Packer{Dirs: cfg.Dirs, Agent: h.Agent, Privileged: hostfs.Privileged()}
	var layers []disk.Layers
	if img.Mutable {
		layers, err = packer.FromDir(ctx, img.Layers[0])
	} else {
		layers, err = packer.FromLayers(ctx, img.Layers)
	}
	if err == nil && cfg.Base != "" {
		layers = append(layers, disk.Layers{})
		layers[len(layers)-1], err = packer.FromTree(ctx, cfg.Base)
	}
	if err != nil {
		return nil, err
	}
	m, err := newMachine(cfg, layers, h.KernelArgs)
	if err == nil {
		err = m.checkRoomFor(cfg.FirstMounts)
	}
	if err != nil {
		return nil, err
	}
	m.packer = packer
	if m.agent.Info, m.agent.Env = img.Settle(cfg); cfg.Resume == nil {
		return m, disk.Create(ctx, m.changes, m.diskSize, cfg.Dirs.Cache)
	}
	return m, h.prepareResume(ctx, m, cfg.Resume)
}

func (h *host) prepareResume(ctx context.Context, m *machine, resume *provider.Resume) error {
	for _, mount := range resume.Mounts {
		mounted, err := m.packer.FromTree(ctx, mount.Tree)
		if err != nil {
			return err
		}
		m.mounted = append(m.mounted, mounted)
	}
	have, err := h.have(m)
	if err := cmp.Or(err, needs.Check(resume.Needs, have), json.Unmarshal(resume.State, &m.hardware)); err != nil {
		return err
	}
	m.agent.Restored = true
	return resume.WriteDisk(ctx, m.changes)
}

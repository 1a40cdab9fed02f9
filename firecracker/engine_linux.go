package firecracker

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/kernel"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/engine/systemd"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// An engine implements [provider.Provider].
type engine struct {
	opts Options

	// mu guards hosts, which holds the result of each probe under the path of its cache directory.
	mu    sync.Mutex
	hosts map[string]*host
}

// A host holds what a probe found on this machine. It does not change afterwards.
type host struct {
	Options // with the defaults filled in
	// kernels are those that a guest might boot, best first. The choice is Kernel, and bootable is made from it.
	kernels  []string
	bootable kernel.Bootable
	cgroups  systemd.Cgroups
	// hasSeccomp says that the monitor was built with its seccomp filters.
	hasSeccomp  bool
	versionText string
	// canGrow says that a guest can plug memory, and be held to its size.
	canGrow bool
}

func newProvider(opts Options) provider.Provider {
	return &engine{opts: opts, hosts: map[string]*host{}}
}

func (*engine) Name() string                  { return name }
func (*engine) Isolation() provider.Isolation { return provider.MicroVM }

// Reclaim waits until the monitor that used dirs.Work has ended, and removes that monitor's cgroup.
func (*engine) Reclaim(ctx context.Context, dirs provider.Dirs) error {
	return supervisor.Reclaim(ctx, dirs.Work)
}

// probed returns what Probe found for dirs.
func (e *engine) probed(dirs provider.Dirs) (*host, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if h := e.hosts[dirs.Cache]; h != nil {
		return h, nil
	}
	return nil, errors.New("the provider has not been probed")
}

// Start boots a new machine, or restores the one in cfg.Resume.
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

// prepareMachine creates the disks for cfg, and describes the machine. It starts no monitor.
func (h *host) prepareMachine(ctx context.Context, cfg provider.Config) (*machine, error) {
	img, err := image.Prepare(ctx, cfg)
	if err != nil {
		return nil, err
	}
	var saved hardware
	if cfg.Resume != nil {
		if err := json.Unmarshal(cfg.Resume.State, &saved); err != nil {
			return nil, err
		}
	}
	packer := disk.Packer{Dirs: cfg.Dirs, Agent: h.Agent, Privileged: hostfs.Privileged()}
	var layers, mounted []disk.Layers
	if cfg.Resume != nil && !saved.Journalled {
		layers, mounted, err = findDisks(ctx, packer, cfg.Resume)
	} else {
		layers, mounted, err = packDisks(ctx, packer, img, cfg)
	}
	if err != nil {
		return nil, err
	}
	m, err := newMachine(cfg, layers, h.KernelArgs)
	if err != nil {
		return nil, err
	}
	if cfg.Resume != nil {
		m.hardware = saved
	} else if h.canGrow {
		if err := m.reserveGrowth(); err != nil {
			return nil, err
		}
	}
	if err := m.checkRoomFor(cfg.FirstMounts); err != nil {
		return nil, err
	}
	m.packer = packer
	m.mounted = mounted
	m.agent.Info, m.agent.Env = img.Settle(cfg)
	m.agent.Limits = cfg.Limits
	m.agent.LimitsView = agent.MountedByAgent
	if cfg.Resume == nil {
		err = disk.Create(ctx, m.changes, m.diskSize, cfg.Dirs.Cache)
	} else {
		err = h.prepareResume(ctx, m, cfg.Resume)
	}
	if err != nil {
		return nil, err
	}
	if err := m.shareSlot(ctx, mounted); err != nil {
		return nil, err
	}
	return m, m.keepDisks()
}

// packDisks returns the read-only disks of the image and of cfg.Base, and those of a resumed sandbox's mounts. It
// builds each disk that the cache lacks.
func packDisks(
	ctx context.Context, packer disk.Packer, img *image.Image, cfg provider.Config,
) (layers, mounted []disk.Layers, err error) {
	if img.Mutable {
		layers, err = packer.FromDir(ctx, img.Layers[0])
	} else {
		layers, err = packer.FromLayers(ctx, img.Layers)
	}
	if err != nil {
		return nil, nil, err
	}
	if cfg.Base != "" {
		base, err := packer.FromTree(ctx, cfg.Base)
		if err != nil {
			return nil, nil, err
		}
		layers = append(layers, base)
	}
	if cfg.Resume == nil {
		return layers, nil, nil
	}
	for _, mount := range cfg.Resume.Mounts {
		packed, err := packer.FromTree(ctx, mount.Tree)
		if err != nil {
			return nil, nil, err
		}
		mounted = append(mounted, packed)
	}
	return layers, mounted, nil
}

// findDisks takes the place of packDisks for memory that the first release saved, whose disks have other names in
// the cache.
func findDisks(
	ctx context.Context, packer disk.Packer, resume *provider.Resume,
) (layers, mounted []disk.Layers, _ error) {
	var all []disk.Layers
	for i := 0; resume.Needs[diskNeed(i)] != ""; i++ {
		found, err := packer.Find(ctx, resume.Needs[diskNeed(i)])
		if err != nil {
			return nil, nil, err
		}
		all = append(all, found)
	}
	firstMount := len(all) - len(resume.Mounts)
	if firstMount < 0 {
		return nil, nil, fmt.Errorf("%w: the saved memory has %d mounts, and names only %d disks",
			provider.ErrIncompatible, len(resume.Mounts), len(all))
	}
	return all[:firstMount:firstMount], all[firstMount:], nil
}

// prepareResume checks that this host can restore the saved memory, and writes the disk that was saved with it.
func (h *host) prepareResume(ctx context.Context, m *machine, resume *provider.Resume) error {
	have, err := h.currentNeeds(m)
	if err != nil {
		return err
	}
	if err := needs.Check(resume.Needs, have); err != nil {
		return err
	}
	m.agent.Restored = true
	return resume.WriteDisk(ctx, m.changes)
}

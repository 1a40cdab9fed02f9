package firecracker

import (
	"context"
	"crypto/rand"
	"errors"
	"net"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/kernel"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/engine/systemd"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/provider"
)

// features are those that the provider has on every host where it works at all.
var features = []provider.Feature{
	provider.OCIImages, provider.DirImages,
	provider.Subprocesses, provider.Signals, provider.Terminals, provider.Users, provider.Ports, provider.Outlive,
	provider.NewPrivileges, provider.ProtectedInit, provider.CopyOnWrite,
	provider.MemoryLimit, provider.ProcessLimit, provider.DiskLimit,
	provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata, provider.VisibleLimits, provider.LinuxKernel,
	provider.ExtendedAttributes,
}

// A trial is the result of a trial boot, which is the slow part of a probe. It is stored in the cache.
type trial struct {
	Version    string
	HasSeccomp bool
	// NoEgress says why the guest could not capture connections.
	NoEgress string
	// NoResize says why the guest's balloon could not be set.
	NoResize string
	// Failure says why the guest did not boot. It is stored too, or a host whose KVM hangs would wait at every start.
	Failure *provider.Obstacle
}

// Probe checks that this host can boot a microVM, and remembers what it found for later calls with the same dirs.
func (e *engine) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	h := &host{Options: e.opts}
	if err := h.findRequirements(ctx, dirs); err != nil {
		return provider.Capabilities{}, err
	}
	result, err := h.runTrial(ctx, dirs)
	if err != nil {
		return provider.Capabilities{}, err
	}
	h.versionText = result.Version
	h.hasSeccomp = result.HasSeccomp
	if err := h.checkSeccomp(); err != nil {
		return provider.Capabilities{}, err
	}
	h.cgroups = systemd.FindCgroups(ctx, e.opts.CgroupParent)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.hosts[dirs.Cache] = h
	return h.capabilities(result), nil
}

// capabilities returns what the provider can do on this host.
func (h *host) capabilities(result trial) provider.Capabilities {
	noSharing := provider.Obstacle{
		Reason: "a microVM cannot share the host's directories",
		Remedy: "copy files in, or use gVisor",
	}
	caps := provider.Capabilities{
		Version:     result.Version,
		Persistence: provider.Memory,
		Features:    slices.Clone(features),
		Missing: map[provider.Feature]provider.Obstacle{
			provider.Binds:      noSharing,
			provider.HostImage:  noSharing,
			provider.WasmImages: {Reason: "a microVM runs only Linux programs"},
			provider.Growth: {
				Reason: "a microVM cannot outgrow the size that it booted with",
				Remedy: "create it large, and shrink it",
			},
		},
	}
	// declare adds a feature if whyNot is empty, and otherwise records the obstacle.
	declare := func(feature provider.Feature, whyNot, remedy string) {
		if whyNot == "" {
			caps.Features = append(caps.Features, feature)
		} else {
			caps.Missing[feature] = provider.Obstacle{Reason: whyNot, Remedy: remedy}
		}
	}
	var noCPULimit string
	if err := h.cgroups.Missing[cgroup.CPU]; err != nil {
		noCPULimit = err.Error()
	}
	declare(provider.CPULimit, noCPULimit, cgroup.Remedy)
	declare(provider.Egress, result.NoEgress, "use a kernel that has the tun driver, or veth and packet sockets built in")
	var noContainers string
	if lacks := h.bootable.LacksForContainers; len(lacks) > 0 {
		noContainers = "the guest's kernel lacks " + strings.Join(lacks, ", ")
	}
	declare(provider.Containers, noContainers, "use a kernel that has those, built in or as modules")
	if err := h.cgroups.Missing[cgroup.Memory]; err != nil { // the guest could lie about its balloon
		declare(provider.Resize, err.Error(), cgroup.Remedy)
	} else {
		declare(provider.Resize, result.NoResize, "use a kernel that has the virtio_balloon driver")
	}
	return caps
}

// findRequirements is the quick part of a probe. It fills in the defaults of h.Options, and checks that each program
// and device is there.
func (h *host) findRequirements(ctx context.Context, dirs provider.Dirs) error {
	if err := h.findPrograms(); err != nil {
		return err
	}
	if err := checkKVM("/dev/kvm"); err != nil {
		return err
	}
	if err := h.checkJailer(); err != nil {
		return err
	}
	if err := h.findKernels(); err != nil {
		return err
	}
	if err := h.findTimeout(); err != nil {
		return err
	}
	_, err := disk.Formatter()
	if err != nil {
		return err
	}
	if h.Agent, err = agent.Locate(ctx, h.Agent, dirs.Cache); err != nil {
		return err
	}
	return supervisor.CheckVisible(h.Binary, h.Jailer, dirs.Work, dirs.Cache)
}

// runTrial sets h.bootable, and returns the result of a trial boot: from the cache, or else from a new one.
func (h *host) runTrial(ctx context.Context, dirs provider.Dirs) (trial, error) {
	files := append([]string{h.Binary, h.Jailer, h.Agent}, h.kernels...)
	slot := cache.ProbeSlotFor[trial](dirs.Cache, name, h.Options, files...)
	result, known := slot.Load()
	if known && result.Failure != nil {
		return result, result.Failure
	}
	source := kernel.Source{Modules: h.Modules, Agent: h.Agent, Drivers: drivers, ContainerDrivers: containerDrivers}
	var err error
	if h.Kernel, h.bootable, err = kernel.Choose(source, h.kernels, dirs.Cache); err != nil {
		return result, &provider.Obstacle{Reason: err.Error(), Remedy: installKernel}
	}
	if known {
		return result, nil
	}

	if result.Version, err = h.version(ctx); err != nil {
		return result, err
	}
	if h.hasSeccomp, err = hasSeccompFilters(h.Binary); err != nil {
		return result, err
	}
	if err := h.checkSeccomp(); err != nil {
		return result, err
	}
	result.HasSeccomp = h.hasSeccomp
	err = h.tryBoot(ctx, dirs, &result)
	if errors.Is(err, errNoBoot) {
		result.Failure = &provider.Obstacle{
			Reason: "KVM opens, but " + err.Error(),
			Remedy: "use bare metal or working nested virtualisation, or raise SANDBOX_BOOT_TIMEOUT; " +
				"to try again before a reboot, delete " + slot.Path,
		}
		return result, errors.Join(result.Failure, slot.Store(result))
	}
	if err != nil {
		return result, &provider.Obstacle{Reason: "a trial boot failed: " + err.Error(), Remedy: installKernel}
	}
	return result, slot.Store(result)
}

// tryBoot boots a small machine without an image, and records in result which optional drivers do not work.
func (h *host) tryBoot(ctx context.Context, dirs provider.Dirs, result *trial) error {
	cfg := provider.Config{ID: rand.Text(), Dirs: dirs, Limits: provider.Limits{Memory: 64 << 20, Disk: 16 << 20}}
	m, err := newMachine(cfg, nil, h.KernelArgs)
	if err != nil {
		return err
	}
	if err := disk.Create(ctx, m.changes, m.diskSize, dirs.Cache); err != nil {
		return err
	}
	m.VCPUs = 1
	m.agent.Info.Dir = "/"
	instance, err := h.boot(ctx, cfg, m)
	if err != nil {
		return err
	}
	refuse := func(context.Context, provider.Destination, func() (net.Conn, error)) error {
		return errors.ErrUnsupported
	}
	if err := instance.OpenEgress(ctx, provider.Gateway{Serve: refuse}); err != nil {
		result.NoEgress = err.Error()
	}
	// The monitor refuses to set the balloon unless a driver has taken the device.
	balloonCtx, cancel := context.WithTimeout(ctx, h.BootTimeout)
	defer cancel()
	if err := newAPI(balloonCtx, instance.inJail(apiSocket)).setBalloon(balloonCtx, 0); err != nil {
		result.NoResize = err.Error()
	}
	cancelErr := ctx.Err() // a cancelled trial must not be stored as a lack of drivers
	closeErr := instance.Close()
	return errors.Join(cancelErr, closeErr)
}

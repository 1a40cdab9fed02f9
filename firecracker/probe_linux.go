package firecracker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/kernel"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/engine/verdict"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	install    = "install firecracker and jailer from Firecracker's releases, 1.16.1 or later, and put them on PATH"
	nameKernel = "install a distribution's kernel with its modules, or name a vmlinux in SANDBOX_KERNEL"
)

var features = []provider.Feature{
	provider.OCIImages, provider.DirImages,
	provider.Subprocesses, provider.Signals, provider.Terminals, provider.Users, provider.Ports,
	provider.NewPrivileges, provider.ProtectedInit, provider.CopyOnWrite, provider.MemoryLimit, provider.ProcessLimit, provider.DiskLimit,
	provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata,
}

// A trial is the slow part of a probe.
type trial struct {
	Version string
	// NoEgress says why the guest could not capture connections.
	NoEgress string
	// NoResize says why its balloon did not follow.
	NoResize string
	// Failure is kept too, or a host whose KVM hangs would wait at every start.
	Failure *provider.Obstacle
}

func (e *engine) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	h := &host{Options: e.opts, cgroups: cgroup.Find(e.opts.CgroupParent)}
	result, err := h.probe(ctx, dirs)
	if err != nil {
		return provider.Capabilities{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.hosts[dirs.Cache], h.versionText = h, result.Version

	shareNothing := provider.Obstacle{Reason: "a microVM cannot share the host's directories", Remedy: "copy files in, or use gVisor"}
	caps := provider.Capabilities{Version: result.Version, Persistence: provider.Memory, Features: slices.Clone(features)}
	caps.Missing = map[provider.Feature]provider.Obstacle{
		provider.Binds: shareNothing, provider.HostImage: shareNothing, provider.WasmImages: {Reason: "it runs only Linux programs"},
	}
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
	declare(provider.Egress, result.NoEgress, "use a kernel that has the tun driver")
	if err := h.cgroups.Missing[cgroup.Memory]; err != nil { // the guest could lie about its balloon
		declare(provider.Resize, err.Error(), cgroup.Remedy)
	} else {
		declare(provider.Resize, result.NoResize, "use a kernel that has the virtio_balloon driver")
	}
	declare(provider.Growth, "a microVM cannot outgrow the size that it booted with", "create it large, and shrink it")
	return caps, nil
}

func (h *host) probe(ctx context.Context, dirs provider.Dirs) (result trial, err error) {
	for _, check := range []func() error{h.findPrograms, func() error { return checkKVM("/dev/kvm") }, h.checkJailer, h.findKernel, h.findTimeout} {
		if err := check(); err != nil {
			return result, err
		}
	}
	if _, err := disk.Formatter(); err != nil {
		return result, err
	}
	if h.Agent, err = agent.Locate(ctx, h.Agent, dirs.Cache); err != nil {
		return result, err
	}
	if err := supervisor.CheckVisible(h.Binary, h.Jailer, dirs.Work, dirs.Cache); err != nil {
		return result, err
	}
	slot := verdict.For[trial](dirs.Cache, name, h.Options, h.Binary, h.Jailer, h.Kernel, h.Agent)
	result, known := slot.Recall()
	if known && result.Failure != nil {
		return result, result.Failure
	}
	h.bootable, err = kernel.Prepare(kernel.Source{Kernel: h.Kernel, Modules: h.Modules, Agent: h.Agent, Drivers: drivers}, dirs.Cache)
	if err != nil {
		return result, &provider.Obstacle{Reason: err.Error(), Remedy: nameKernel}
	}
	if known {
		return result, nil
	}

	if result.Version, err = h.version(ctx); err != nil {
		return result, err
	}
	switch err := h.tryBoot(ctx, dirs, &result); {
	case errors.Is(err, errNoBoot):
		result.Failure = &provider.Obstacle{
			Reason: "KVM opens, but " + err.Error(),
			Remedy: "use bare metal or working nested virtualisation, or raise SANDBOX_BOOT_TIMEOUT; to try again before a reboot, delete " + slot.Path,
		}
		return result, errors.Join(result.Failure, slot.Keep(result))
	case err != nil:
		return result, &provider.Obstacle{Reason: "a trial boot failed: " + err.Error(), Remedy: nameKernel}
	}
	return result, slot.Keep(result)
}

func lookPath(candidates ...string) (string, bool) {
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			path, err = hostfs.Resolve(path)
			return path, err == nil
		}
	}
	return "", false
}

func (h *host) findPrograms() error {
	wanted, found := cmp.Or(h.Binary, "firecracker"), false
	if h.Binary, found = lookPath(wanted); found && !h.WithoutJailer {
		candidates := []string{h.Jailer}
		if wanted = cmp.Or(h.Jailer, "jailer"); h.Jailer == "" {
			candidates = []string{filepath.Join(filepath.Dir(h.Binary), wanted), wanted}
		}
		h.Jailer, found = lookPath(candidates...)
	}
	if !found {
		return &provider.Obstacle{Reason: wanted + " is not installed", Remedy: install}
	}
	return nil
}

func checkKVM(device string) error {
	file, err := os.OpenFile(device, os.O_RDWR, 0)
	switch {
	case err == nil:
		return file.Close()
	case errors.Is(err, fs.ErrPermission):
		return &provider.Obstacle{Reason: "this user may not open " + device, Remedy: "run as root, or join the kvm group"}
	default:
		return &provider.Obstacle{
			Reason: "there is no usable " + device,
			Remedy: "load kvm_intel or kvm_amd; in a virtual machine enable nested virtualisation, and in a container pass the device in",
		}
	}
}

func (h *host) checkJailer() error {
	if h.WithoutJailer || hostfs.Privileged() {
		return nil
	}
	return &provider.Obstacle{Reason: "the jailer needs root", Remedy: "run as root, or set Options.WithoutJailer"}
}

func (h *host) findKernel() error {
	if named := cmp.Or(h.Kernel, os.Getenv("SANDBOX_KERNEL")); named != "" {
		var err error
		if h.Kernel, err = hostfs.Resolve(named); err != nil {
			return &provider.Obstacle{Reason: "there is no kernel at " + named, Remedy: nameKernel}
		}
		return nil
	}
	var running unix.Utsname
	_ = unix.Uname(&running) // then there is one candidate fewer
	beside, _ := fs.Glob(os.DirFS(filepath.Dir(h.Binary)), "vmlinux*")
	for i := range beside {
		beside[i] = filepath.Join(filepath.Dir(h.Binary), beside[i])
	}
	installed, _ := filepath.Glob("/boot/vmlinu[xz]-*")
	slices.Reverse(installed)
	for _, path := range slices.Concat(beside, []string{"/boot/vmlinuz-" + unix.ByteSliceToString(running.Release[:])}, installed) {
		if unix.Access(path, unix.R_OK) == nil && !strings.HasSuffix(path, ".config") {
			h.Kernel = path
			return nil
		}
	}
	return &provider.Obstacle{Reason: "there is no readable kernel in /boot or beside firecracker", Remedy: nameKernel}
}

func (h *host) findTimeout() (err error) {
	if text := os.Getenv("SANDBOX_BOOT_TIMEOUT"); text != "" && h.BootTimeout == 0 {
		if h.BootTimeout, err = time.ParseDuration(text); err != nil || h.BootTimeout <= 0 {
			return &provider.Obstacle{Reason: fmt.Sprintf("SANDBOX_BOOT_TIMEOUT is %q", text), Remedy: "set it to a duration, such as 30s"}
		}
	}
	h.BootTimeout = cmp.Or(h.BootTimeout, 15*time.Second)
	return nil
}

func (h *host) tryBoot(ctx context.Context, dirs provider.Dirs, result *trial) error {
	cfg := provider.Config{ID: rand.Text(), Dirs: dirs, Limits: provider.Limits{Memory: 64 << 20, Disk: 16 << 20}}
	m, err := newMachine(cfg, nil, h.KernelArgs)
	if err == nil {
		err = disk.Create(ctx, m.changes, m.diskSize, dirs.Cache)
	}
	if err != nil {
		return err
	}
	m.VCPUs, m.agent.Info.Dir = 1, "/"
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
	// The monitor refuses this unless a driver has taken the device.
	answering, cancel := context.WithTimeout(ctx, h.BootTimeout)
	defer cancel()
	if err := newAPI(answering, instance.inJail(apiSocket)).setBalloon(answering, 0); err != nil {
		result.NoResize = err.Error()
	}
	return errors.Join(ctx.Err(), instance.Close())
}

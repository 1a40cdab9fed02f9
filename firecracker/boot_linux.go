package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/pager"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// These are the names of the files in a jail. A memory snapshot holds the names of the disks and of the vsock socket,
// so those must never change.
const (
	kernelFile    = "vmlinux"
	initramfsFile = "initramfs"
	changesFile   = "changes"
	emptyFile     = "empty"
	apiSocket     = "api.sock"
	vsockSocket   = "vsock.sock"
)

const (
	// monitorMemory and monitorPids are what the monitor may use beside the guest's memory.
	monitorMemory = 128 << 20
	monitorPids   = 64
	// largestBinary is room for the jailer's copy of the monitor, under the limit on the size of files.
	largestBinary = 128 << 20
)

const unjailedCaveat = "Firecracker runs without its jailer, as the host process's user."

var errNoBoot = errors.New("the guest did not boot")

// layerFile returns the name, in a jail, of the image's disk number i.
func layerFile(i int) string { return "layers" + strconv.Itoa(i) }

// boot starts a monitor, boots or restores m in it, and connects to the agent.
func (h *host) boot(ctx context.Context, cfg provider.Config, m *machine) (*vm, error) {
	plan, err := h.plan(cfg, m)
	if err != nil {
		return nil, err
	}
	var group *cgroup.Group
	process, err := supervisor.LaunchDuring(&plan, func(awaitPID func() (int, error)) (err error) {
		if group, err = h.newCgroup(ctx, cfg, m, awaitPID); err == nil {
			plan.StartIn(group)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	v := &vm{machine: m, host: h, supervisor: process, plan: plan, group: group}
	console := readConsole(process.Stream)
	stop := sync.OnceValue(func() error { return v.stopMonitor(console) })

	bootCtx, cancel := context.WithTimeout(ctx, h.BootTimeout)
	defer cancel()
	stopWatching := context.AfterFunc(console.open, cancel) // the console ends when the monitor exits
	defer stopWatching()
	if err := v.startGuest(bootCtx, cfg, stop); err != nil {
		stopReason := stop()
		switch {
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case pager.IsReadError(stopReason):
			return nil, stopReason
		case errors.Is(bootCtx.Err(), context.DeadlineExceeded):
			return nil, fmt.Errorf("%w within %v: %w", errNoBoot, h.BootTimeout, stopReason)
		case errors.Is(err, context.Canceled), errors.Is(err, io.EOF): // the monitor exited
			return nil, stopReason
		}
		return nil, err
	}

	v.fillMemory()
	v.tendDisk(cfg.KeepMark)
	if cfg.Outlive > 0 { // a guest that lacks pages would hang if its owner died
		if err := v.AwaitMemory(ctx); err != nil {
			return nil, errors.Join(err, v.Close())
		}
	}
	// The processor limit comes last, since a small one would slow the boot.
	if err := group.LimitCPU(cfg.Limits.CPUs); err != nil {
		return nil, errors.Join(err, v.Close())
	}
	return v, nil
}

// tendDisk has the guest's disk flushed for as long as keepMark exists, and trimmed.
func (v *vm) tendDisk(keepMark string) {
	v.FlushWhile(func() bool {
		_, err := os.Stat(keepMark)
		return err == nil
	})
	if !v.boot.OnlyChanges {
		v.trimmer = startTrimmer(v.Instance, v.changes)
	}
}

// startGuest has the monitor boot or restore the machine, and sets v.Instance once the agent answers.
func (v *vm) startGuest(ctx context.Context, cfg provider.Config, stop func() error) error {
	api := newAPI(ctx, v.inJail(apiSocket))
	if err := api.limitConsole(ctx); err != nil {
		return err
	}
	var err error
	if cfg.Resume == nil {
		err = v.host.configure(ctx, api, v.machine)
	} else {
		err = v.restore(ctx, api, cfg.Resume)
	}
	if err != nil {
		return err
	}
	opts := v.agent
	opts.Stop = stop
	opts.Observe = cfg.Observe
	if v.host.WithoutJailer {
		opts.Info.Caveats = append(opts.Info.Caveats, unjailedCaveat)
	}
	if !v.host.hasSeccomp {
		opts.Info.Caveats = append(opts.Info.Caveats, unfilteredCaveat)
	}
	return v.connect(ctx, opts)
}

// connect sets v.Instance once the agent answers.
func (v *vm) connect(ctx context.Context, opts agent.Options) error {
	conn, err := dialAgent(ctx, v.inJail(vsockSocket))
	if err != nil {
		return err
	}
	v.channel = handover.Lead(conn)
	v.Instance, err = agent.Connect(ctx, v.channel, opts)
	return err
}

// stopMonitor ends the monitor, and returns what is known of why the machine stopped. The result is never nil.
func (v *vm) stopMonitor(console *console) error {
	log := v.supervisor.Stop()
	pagerErr := v.stopPager()
	if !v.boot.OnlyChanges && console.hasDiskFailed() {
		noteLostWrites(v.plan.Work)
	}
	switch {
	case pager.IsReadError(pagerErr):
		return pagerErr
	case v.group.OOMKills() > 0:
		return provider.ErrOutOfMemory
	case pagerErr != nil:
		return fmt.Errorf("%w; loading its memory: %w", console.stopReason(log), pagerErr)
	}
	return console.stopReason(log)
}

// writeEmptySlot creates the file that stands in for the disk of a later mount, or for a disk that is lost.
func writeEmptySlot(workDir string) error {
	file, err := os.OpenFile(filepath.Join(workDir, emptyFile), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := file.Truncate(bootconfig.EmptySlot); err != nil {
		return err
	}
	if err := file.Chmod(0o644); err != nil { // the monitor has another user id, whatever the umask was
		return err
	}
	return file.Close()
}

// plan prepares the files of m's jail, and returns the supervisor's plan for running the monitor there.
func (h *host) plan(cfg provider.Config, m *machine) (supervisor.Plan, error) {
	empty := filepath.Join(cfg.Dirs.Work, emptyFile)
	if err := writeEmptySlot(cfg.Dirs.Work); err != nil {
		return supervisor.Plan{}, err
	}
	changes, err := os.Stat(m.changes)
	if err != nil {
		return supervisor.Plan{}, err
	}
	jail := &supervisor.Jail{
		Dir:      filepath.Join(supervisor.Stage, filepath.Base(h.Binary), cfg.ID, "root"), // where the jailer looks
		ReadOnly: map[string]string{kernelFile: h.bootable.Image, initramfsFile: h.bootable.Initramfs, emptyFile: empty},
		Writable: map[string]string{changesFile: m.changes},
		// The monitor owns the disk's file, and could grow that file without this limit.
		Rlimits: map[int]uint64{syscall.RLIMIT_FSIZE: uint64(max(changes.Size(), m.imageSize(), largestBinary))},
	}
	for i, layers := range m.layers {
		jail.ReadOnly[layerFile(i)] = layers.Path
	}
	plan := supervisor.Plan{
		Agent: h.Agent, Work: cfg.Dirs.Work,
		ExitSave: supervisor.ExitSave{Mark: cfg.KeepMark, Time: supervisor.MaxExitSaveTime},
		Jail:     jail, Command: []string{h.Binary}, Expendable: true, ShowAt: filepath.Join(jail.Dir, shownDir),
	}
	for i, path := range m.slotFiles(m.mounted) {
		plan.Shown = append(plan.Shown, supervisor.Shown{Name: strconv.Itoa(i + 1), Path: path})
	}
	if cfg.Resume != nil && cfg.Resume.Image == nil {
		plan.Shown = append(plan.Shown, supervisor.Shown{Name: memoryName, Path: cfg.Resume.Dir})
	}
	if hostfs.Privileged() {
		plan.FirstID = supervisor.RandomID()
	}
	if !h.WithoutJailer {
		user := strconv.Itoa(plan.FirstID)
		plan.Command = []string{
			h.Jailer, "--id", cfg.ID, "--exec-file", h.Binary, "--uid", user, "--gid", user,
			"--chroot-base-dir", supervisor.Stage, "--",
		}
		if err := os.Chown(m.changes, plan.FirstID, plan.FirstID); err != nil {
			return supervisor.Plan{}, err
		}
	}
	plan.Command = append(plan.Command, "--api-sock", apiSocket, "--level", "Error")
	return plan, nil
}

// newCgroup creates the monitor's cgroup, with those limits that this host can enforce. They matter if a guest takes
// over its monitor.
func (h *host) newCgroup(
	ctx context.Context, cfg provider.Config, m *machine, awaitPID func() (int, error),
) (*cgroup.Group, error) {
	group, err := h.cgroups.Create(ctx, cfg.ID, cfg.Dirs.Work, awaitPID)
	if err != nil {
		return nil, err
	}
	if group.Has(cgroup.Memory) {
		if err := group.LimitMemory(m.hostMemory()); err != nil {
			return nil, err
		}
	}
	if group.Has(cgroup.Pids) {
		if err := group.LimitPids(monitorPids); err != nil {
			return nil, err
		}
	}
	return group, nil
}

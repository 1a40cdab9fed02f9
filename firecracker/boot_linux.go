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
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// The files in a jail. A memory snapshot names the disks and the vsock, so those never change.
const (
	kernelFile    = "vmlinux"
	initramfsFile = "initramfs"
	changesFile   = "changes"
	emptyFile     = "empty"
	apiSocket     = "api.sock"
	vsockSocket   = "vsock.sock"
)

// What the monitor takes beside the guest.
const (
	monitorMemory = 128 << 20
	monitorPids   = 64
	largestBinary = 128 << 20
)

const unjailed = "Firecracker runs without its jailer, as the host process's user."

var errNoBoot = errors.New("the guest did not boot")

func layerFile(i int) string { return "layers" + strconv.Itoa(i) }

func (h *host) boot(ctx context.Context, cfg provider.Config, m *machine) (*vm, error) {
	plan, err := h.plan(cfg, m)
	if err != nil {
		return nil, err
	}
	group, err := h.limit(cfg, m)
	if err != nil {
		return nil, err
	}
	plan.Cgroups, plan.CgroupUnified = group.Dirs(), group.Unified()
	process, err := supervisor.Launch(plan)
	if err != nil {
		return nil, err
	}
	console := readConsole(process.Stream)
	stop := sync.OnceValue(func() error {
		log := process.Stop()
		if !m.boot.OnlyChanges && console.hasDiskFailed() {
			noteLostWrites(cfg.Dirs.Work)
		}
		if group.OOMKills() > 0 {
			return provider.ErrOutOfMemory
		}
		return console.lastWords(log)
	})

	booting, cancel := context.WithTimeout(ctx, h.BootTimeout)
	defer cancel()
	defer context.AfterFunc(console.open, cancel)()
	explain := func(err, lastWords error) error {
		switch {
		case ctx.Err() != nil:
			return ctx.Err()
		case errors.Is(booting.Err(), context.DeadlineExceeded):
			return fmt.Errorf("%w within %v: %w", errNoBoot, h.BootTimeout, lastWords)
		case errors.Is(err, context.Canceled), errors.Is(err, io.EOF): // the monitor exited
			return lastWords
		}
		return err
	}
	v := &vm{machine: m, host: h, supervisor: process, plan: plan, group: group}
	api, start := newAPI(booting, v.inJail(apiSocket)), h.configure
	if cfg.Resume != nil {
		start = h.restore
	}
	if err = api.limitConsole(booting); err == nil {
		err = start(booting, api, m)
	}
	if err != nil {
		return nil, explain(err, stop())
	}
	conn, err := dialAgent(booting, v.inJail(vsockSocket))
	if err != nil {
		return nil, explain(err, stop())
	}

	opts := m.agent
	opts.Stop, opts.Observe = stop, cfg.Observe
	if h.WithoutJailer {
		opts.Info.Caveats = append(opts.Info.Caveats, unjailed)
	}
	v.channel = handover.Lead(conn)
	if v.Instance, err = agent.Connect(booting, v.channel, opts); err != nil {
		return nil, explain(err, stop())
	}
	v.FlushWhile(func() bool {
		_, err := os.Stat(cfg.KeepMark)
		return err == nil
	})
	if !m.boot.OnlyChanges {
		v.trimmer = startTrimmer(v.Instance, m.changes)
	}
	if err := group.LimitCPU(cfg.Limits.CPUs); err != nil { // not before, or a small one would slow the boot
		return nil, errors.Join(err, v.Close())
	}
	return v, nil
}

// writeEmptySlot makes the disk that stands in for one that is yet to come, or is lost.
func writeEmptySlot(workDir string) error {
	file, err := os.OpenFile(filepath.Join(workDir, emptyFile), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	return errors.Join(file.Truncate(bootconfig.EmptySlot), file.Chmod(0o644), file.Close())
}

func (h *host) plan(cfg provider.Config, m *machine) (supervisor.Plan, error) {
	id, empty := cfg.ID, filepath.Join(cfg.Dirs.Work, emptyFile)
	if err := writeEmptySlot(cfg.Dirs.Work); err != nil {
		return supervisor.Plan{}, err
	}
	changes, err := os.Stat(m.changes)
	if err != nil {
		return supervisor.Plan{}, err
	}
	jail := &supervisor.Jail{
		Dir:      filepath.Join(supervisor.Stage, filepath.Base(h.Binary), id, "root"), // where the jailer looks
		ReadOnly: map[string]string{kernelFile: h.bootable.Image, initramfsFile: h.bootable.Initramfs, emptyFile: empty},
		Writable: map[string]string{changesFile: m.changes},
		// The monitor owns the disk's file, and could otherwise grow it. The jailer copies a binary.
		Rlimits: map[int]uint64{syscall.RLIMIT_FSIZE: uint64(max(changes.Size(), m.MemoryMiB<<20, largestBinary))},
	}
	for i, layers := range m.layers {
		jail.ReadOnly[layerFile(i)] = layers.Path
	}
	plan := supervisor.Plan{
		Agent: h.Agent, Work: cfg.Dirs.Work, Will: supervisor.Will{Mark: cfg.KeepMark, Time: supervisor.LongestWill},
		Jail: jail, Command: []string{h.Binary}, Expendable: true, ShowAt: filepath.Join(jail.Dir, shownDir),
	}
	for i, disk := range m.mounted {
		plan.Shown = append(plan.Shown, supervisor.Shown{Name: strconv.Itoa(i + 1), Path: disk.Path})
	}
	if cfg.Resume != nil {
		plan.Shown = append(plan.Shown, supervisor.Shown{Name: memoryName, Path: cfg.Resume.Dir})
	}
	if hostfs.Privileged() {
		plan.FirstID = supervisor.RandomID()
	}
	if !h.WithoutJailer {
		user := strconv.Itoa(plan.FirstID)
		plan.Command = []string{
			h.Jailer, "--id", id, "--exec-file", h.Binary, "--uid", user, "--gid", user, "--chroot-base-dir", supervisor.Stage, "--",
		}
		err = os.Chown(m.changes, plan.FirstID, plan.FirstID)
	}
	plan.Command = append(plan.Command, "--api-sock", apiSocket, "--level", "Error")
	return plan, err
}

// limit bounds the monitor, in case it is taken over, as far as this host allows.
func (h *host) limit(cfg provider.Config, m *machine) (*cgroup.Group, error) {
	can := func(c cgroup.Controller) bool { return h.cgroups.Missing[c] == nil }
	group, err := h.cgroups.Create(cfg.ID, cfg.Dirs.Work)
	if err == nil && can(cgroup.Memory) {
		err = group.LimitMemory(m.hostMemory())
	}
	if err == nil && can(cgroup.Pids) {
		err = group.LimitPids(monitorPids)
	}
	return group, err
}

package firecracker

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/kernel"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// qemuHost prepares the kernel, initramfs and agent that Firecracker would boot.
func qemuHost(t *testing.T) *host {
	testenv.NeedRoot(t)
	cache := testenv.CacheDir(t)
	h := &host{Options: Options{KernelArgs: "tsc_early_khz=2500000"}} // under load, calibration would hang
	var err error
	h.Agent, err = agent.Locate(t.Context(), "", cache)
	require.NoError(t, err)
	withConsole := append(slices.Clone(drivers), kernel.Driver{Module: "virtio_console"})
	h.bootable, err = kernel.Prepare(kernel.Source{Kernel: testenv.Kernel(t), Agent: h.Agent, Drivers: withConsole}, cache)
	require.NoError(t, err)
	return h
}

// prepare fills in those of cfg's directories that are not set.
func (h *host) prepare(t *testing.T, cfg provider.Config) *machine {
	cfg.Dirs.Work = cmp.Or(cfg.Dirs.Work, testenv.TempDir(t))
	cfg.Dirs.Cache = cmp.Or(cfg.Dirs.Cache, testenv.CacheDir(t))
	cfg.Progress = func(provider.Progress) {}
	m, err := h.prepareMachine(t.Context(), cfg)
	require.NoError(t, err)
	return m
}

// bootUnderQEMU needs no KVM. QEMU's vsock would, so the agent is on a serial port.
// Closing the instance kills QEMU, and gives the guest no time to write anything out.
func (h *host) bootUnderQEMU(t *testing.T, m *machine) *agent.Instance {
	qemu := testenv.Tool(t, "qemu-system-x86_64")
	readOnly := slices.Concat(m.layers, m.mounted)
	m.boot.Channel = fmt.Sprintf("/dev/vport%dp1", 1+len(readOnly))
	require.NoError(t, writeEmptySlot(m.workDir()))

	args := []string{
		"-M", "microvm", "-accel", "tcg", "-cpu", "max", "-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-smp", fmt.Sprint(m.VCPUs), "-m", fmt.Sprint(m.MemoryMiB),
		"-kernel", h.bootable.Image, "-initrd", h.bootable.Initramfs, "-append", m.commandLine(),
		"-drive", "if=none,id=changes,format=raw,werror=report,file=" + m.changes, "-device",
		"virtio-blk-device,drive=changes",
	}
	for i, layers := range readOnly {
		args = append(args, "-drive", fmt.Sprintf("if=none,id=l%d,format=raw,readonly=on,file=%s", i, layers.Path),
			"-device", fmt.Sprint("virtio-blk-device,drive=l", i))
	}
	args = append(args, "-chardev", "socket,id=agent,fd=3", "-device", "virtio-serial-device", "-device",
		"virtserialport,chardev=agent")

	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	require.NoError(t, err)
	ours, theirs := os.NewFile(uintptr(pair[0]), "guest"), os.NewFile(uintptr(pair[1]), "host")
	cmd := exec.CommandContext(t.Context(), qemu, args...)
	cmd.ExtraFiles, cmd.SysProcAttr = []*os.File{theirs}, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	cmd.Stderr = cmd.Stdout
	require.NoError(t, cmd.Start())
	theirs.Close()
	console := readConsole(output)
	m.agent.Stop = func() error {
		_ = cmd.Process.Kill()
		defer cmd.Wait() //nolint:errcheck // it was killed
		return console.stopReason("")
	}
	instance, err := agent.Connect(t.Context(), ours, m.agent)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, instance.Close()) })
	return instance
}

func run(
	ctx context.Context, t *testing.T, instance *agent.Instance, script string,
) (printed string, exit provider.Exit) {
	_, output, err := instance.Processes().Start(ctx, provider.Command{Args: []string{"sh", "-c", script}})
	require.NoError(t, err)
	defer output.Close()
	for {
		event, err := output.Next(ctx)
		require.NoError(t, err)
		printed += string(event.Data)
		if event.Exit != nil {
			return printed, *event.Exit
		}
	}
}

func TestTheGuestBootsUnderQEMU(t *testing.T) {
	h := qemuHost(t)
	busybox, err := os.ReadFile(testenv.Tool(t, "busybox"))
	require.NoError(t, err)
	file := imagetest.File
	img := imagetest.Image{Layers: [][]byte{imagetest.Tar(t,
		file("bin/sh", 0o755, string(busybox)), imagetest.Link("bin/twin", "bin/sh", 0o755),
		file("d/old", 0o644, ""), file("crowded/old", 0o644, ""), file("gone", 0o644, ""),
		file("owned", 0o4750, "").OwnedBy(1234),
	)}}
	for i := range 6 {
		img.Layers = append(img.Layers, imagetest.Tar(t, file("top", 0o644, fmt.Sprint(i))))
	}
	// This one shares a disk with the one before.
	// The attributes of one opaque directory do not fit in its inode.
	crowded := file("crowded/", 0o755, "")
	crowded.PAXRecords = map[string]string{}
	for _, name := range []string{"a", "b", "c", "d", "e", "f", "longer-than-the-mark"} {
		crowded.PAXRecords["SCHILY.xattr.user."+name] = "value"
	}
	img.Layers = append(img.Layers, imagetest.Tar(t,
		file("d/.wh..wh..opq", 0, ""), file("d/new", 0o644, ""), file(".wh.gone", 0, ""),
		crowded, file("crowded/.wh..wh..opq", 0, ""), file("crowded/new", 0o644, ""),
	))
	img.Config.Env = []string{"FROM=image"}
	guest := h.bootUnderQEMU(t, h.prepare(t, provider.Config{
		Image: imagetest.Write(t, img), Limits: provider.Limits{Memory: 64 << 20, CPUs: 1, Disk: 16 << 20, Processes: 32},
	}))

	for script, want := range map[string]string{
		"echo $FROM $(cat /top) /d/* /gon*":          "image 5 /d/new /gon*\n",
		"stat -c '%u %a' /owned; stat -c %h /bin/sh": "1234 4750\n2\n",
		"echo [ /crowded/* ]":                        "[ /crowded/new ]",
		"ls /lost+found":                             "No such file",
		"mkdir /c; unshare -Urm sh -c 'mount -t cgroup2 x /c; echo max >/c/workload/pids.max'": "can't create",
		"nproc; hostname; ls /sys/class/net":                                                   "1\nsandbox\nlo\n",
		"ls /dev/vd* /dev/console /dev/mem":                                                    "No such file",
		"dd if=/dev/zero of=/big bs=1M; rm /big":                                               "No space left",
	} {
		printed, _ := run(t.Context(), t, guest, script)
		assert.Contains(t, printed, want, script)
	}
	_, exit := run(t.Context(), t, guest, "exec dd if=/dev/zero of=/dev/null bs=100M count=1")
	assert.True(t, exit.OutOfMemory)
	printed, _ := run(t.Context(), t, guest, "for i in $(seq 40); do sleep 100 & done")
	assert.Contains(t, printed, "can't fork")
}

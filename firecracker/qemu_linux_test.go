package firecracker

import (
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

	"github.com/sandbox/sandbox/internal/agent"
	"github.com/sandbox/sandbox/internal/imagetest"
	"github.com/sandbox/sandbox/internal/kernel"
	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/provider"
)

// bootUnderQEMU boots the kernel, initramfs, disks and agent that Firecracker
// would. It needs no KVM. QEMU's vsock would, so the agent is on a serial port.
func bootUnderQEMU(t *testing.T, cfg provider.Config) *agent.Instance {
	qemu := testenv.Tool(t, "qemu-system-x86_64")
	cfg.Dirs, cfg.Progress = provider.Dirs{Work: testenv.TempDir(t), Cache: testenv.CacheDir(t)}, func(provider.Progress) {}
	source := kernel.Source{Kernel: testenv.Kernel(t), Drivers: append(slices.Clone(drivers), kernel.Driver{Module: "virtio_console"})}
	var err error
	source.Agent, err = agent.Locate(t.Context(), "", cfg.Dirs.Cache)
	require.NoError(t, err)
	bootable, err := kernel.Prepare(source, cfg.Dirs.Cache)
	require.NoError(t, err)
	h := host{Options: Options{Agent: source.Agent, KernelArgs: "tsc_early_khz=2500000"}} // under load, calibration would hang
	m, err := h.prepareMachine(t.Context(), cfg)
	require.NoError(t, err)
	m.boot.Channel = fmt.Sprintf("/dev/vport%dp1", 1+len(m.layers))

	args := []string{
		"-M", "microvm", "-accel", "tcg", "-cpu", "max", "-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-smp", fmt.Sprint(m.VCPUs), "-m", fmt.Sprint(m.MemoryMiB),
		"-kernel", bootable.Image, "-initrd", bootable.Initramfs, "-append", m.commandLine(),
		"-drive", "if=none,id=changes,format=raw,file=" + m.changes, "-device", "virtio-blk-device,drive=changes",
	}
	for i, layers := range m.layers {
		args = append(args, "-drive", fmt.Sprintf("if=none,id=l%d,format=raw,readonly=on,file=%s", i, layers.Path),
			"-device", fmt.Sprint("virtio-blk-device,drive=l", i))
	}
	args = append(args, "-chardev", "socket,id=agent,fd=3", "-device", "virtio-serial-device", "-device", "virtserialport,chardev=agent")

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
		return console.lastWords("")
	}
	instance, err := agent.Connect(t.Context(), ours, m.agent)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, instance.Close()) })
	return instance
}

func run(ctx context.Context, t *testing.T, instance *agent.Instance, script string) (printed string, exit provider.Exit) {
	_, output, err := instance.Processes().Start(ctx, provider.Command{Args: []string{"sh", "-c", script}})
	require.NoError(t, err)
	defer output.Close()
	for {
		event, err := output.Next(ctx)
		require.NoError(t, err)
		if printed += string(event.Data); event.Exit != nil {
			return printed, *event.Exit
		}
	}
}

func TestTheGuestBootsUnderQEMU(t *testing.T) {
	testenv.NeedRoot(t)
	busybox, err := os.ReadFile(testenv.Tool(t, "busybox"))
	require.NoError(t, err)
	file := imagetest.File
	img := imagetest.Image{Layers: [][]byte{imagetest.Tar(t,
		file("bin/sh", 0o755, string(busybox)), imagetest.Link("bin/twin", "bin/sh", 0o755),
		file("d/old", 0o644, ""), file("gone", 0o644, ""), file("owned", 0o4750, "").OwnedBy(1234),
	)}}
	for i := range 6 {
		img.Layers = append(img.Layers, imagetest.Tar(t, file("top", 0o644, fmt.Sprint(i))))
	}
	// This one shares a disk with the one before.
	img.Layers = append(img.Layers, imagetest.Tar(t, file("d/.wh..wh..opq", 0, ""), file("d/new", 0o644, ""), file(".wh.gone", 0, "")))
	img.Config.Env = []string{"FROM=image"}
	guest := bootUnderQEMU(t, provider.Config{
		Image: imagetest.Write(t, img), Limits: provider.Limits{Memory: 64 << 20, CPUs: 1, Disk: 16 << 20, Processes: 32},
	})

	for script, want := range map[string]string{
		"echo $FROM $(cat /top) /d/* /gon*":          "image 5 /d/new /gon*\n",
		"stat -c '%u %a' /owned; stat -c %h /bin/sh": "1234 4750\n2\n",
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

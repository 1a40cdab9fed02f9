package firecracker

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/programs"
	"github.com/sandbox/sandbox/provider"
)

const defaultBootTimeout = 15 * time.Second

// These are remedies for obstacles.
const (
	installFirecracker = "install firecracker and jailer from Firecracker's releases, 1.16.1 or later, " +
		"and put them on PATH"
	installKernel = "install a distribution's kernel with its modules, or name a vmlinux in SANDBOX_KERNEL"
)

// releaseSuffix matches what Firecracker's releases add to a program's name, as in firecracker-v1.16.1-x86_64.
var releaseSuffix = "-v*-" + map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]

// findPrograms sets h.Binary and, unless no jailer is wanted, h.Jailer.
func (h *host) findPrograms() error {
	candidates := []string{h.Binary}
	if h.Binary == "" {
		candidates = []string{"firecracker", "firecracker" + releaseSuffix}
	}
	var found bool
	if h.Binary, found = programs.Find(candidates...); !found {
		return &provider.Obstacle{Reason: candidates[0] + " is not installed", Remedy: installFirecracker}
	}
	if h.WithoutJailer {
		return nil
	}
	jailer := cmp.Or(h.Jailer, "jailer")
	candidates = []string{jailer}
	if h.Jailer == "" {
		dir, monitor := filepath.Split(h.Binary)
		suffix := strings.TrimPrefix(monitor, "firecracker")
		candidates = []string{dir + jailer + suffix, dir + jailer, jailer, jailer + releaseSuffix}
	}
	if h.Jailer, found = programs.Find(candidates...); !found {
		return &provider.Obstacle{Reason: jailer + " is not installed", Remedy: installFirecracker}
	}
	return nil
}

// checkKVM returns an obstacle unless this process can open the KVM device.
func checkKVM(device string) error {
	file, err := os.OpenFile(device, os.O_RDWR, 0)
	if errors.Is(err, fs.ErrPermission) {
		return &provider.Obstacle{
			Reason: "this user may not open " + device,
			Remedy: "run as root, or join the kvm group",
		}
	}
	if err != nil {
		return &provider.Obstacle{
			Reason: "there is no usable " + device,
			Remedy: "load kvm_intel or kvm_amd; in a virtual machine enable nested virtualisation, " +
				"and in a container pass the device in",
		}
	}
	return file.Close()
}

// checkJailer returns an obstacle if the jailer is wanted and this process may not run it.
func (h *host) checkJailer() error {
	if h.WithoutJailer || hostfs.Privileged() {
		return nil
	}
	return &provider.Obstacle{Reason: "the jailer needs root", Remedy: "run as root, or set Options.WithoutJailer"}
}

// findKernels sets h.kernels. It needs h.Binary.
func (h *host) findKernels() error {
	if named := cmp.Or(h.Kernel, os.Getenv("SANDBOX_KERNEL")); named != "" {
		path, err := hostfs.Resolve(named)
		if err != nil {
			return &provider.Obstacle{Reason: "there is no kernel at " + named, Remedy: installKernel}
		}
		h.kernels = []string{path}
		return nil
	}
	var running unix.Utsname
	_ = unix.Uname(&running) // an error only shortens the list
	candidates := slices.Concat(
		programs.NewestFirst(filepath.Dir(h.Binary), "vmlinu[xz]*"),
		[]string{"/boot/vmlinuz-" + unix.ByteSliceToString(running.Release[:])},
		programs.NewestFirst("/boot", "vmlinu[xz]-*"))
	for _, path := range candidates {
		if unix.Access(path, unix.R_OK) == nil && !strings.HasSuffix(path, ".config") && !slices.Contains(h.kernels, path) {
			h.kernels = append(h.kernels, path)
		}
	}
	if len(h.kernels) == 0 {
		const reason = "there is no readable kernel in /boot or beside firecracker"
		return &provider.Obstacle{Reason: reason, Remedy: installKernel}
	}
	return nil
}

// findTimeout sets h.BootTimeout, unless the options have.
func (h *host) findTimeout() error {
	if h.BootTimeout != 0 {
		return nil
	}
	text := os.Getenv("SANDBOX_BOOT_TIMEOUT")
	if text == "" {
		h.BootTimeout = defaultBootTimeout
		return nil
	}
	timeout, err := time.ParseDuration(text)
	if err != nil || timeout <= 0 {
		return &provider.Obstacle{
			Reason: fmt.Sprintf("SANDBOX_BOOT_TIMEOUT is %q", text),
			Remedy: "set it to a duration, such as 30s",
		}
	}
	h.BootTimeout = timeout
	return nil
}

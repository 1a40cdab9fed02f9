package firecracker

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const defaultBootTimeout = 15 * time.Second

// These are remedies for obstacles.
const (
	installFirecracker = "install firecracker and jailer from Firecracker's releases, 1.16.1 or later, " +
		"and put them on PATH"
	installKernel = "install a distribution's kernel with its modules, or name a vmlinux in SANDBOX_KERNEL"
)

// lookPath returns the resolved path of the first of the candidates that is a program.
func lookPath(candidates ...string) (string, bool) {
	for _, candidate := range candidates {
		if path, err := exec.LookPath(candidate); err == nil {
			path, err = hostfs.Resolve(path)
			return path, err == nil
		}
	}
	return "", false
}

// findPrograms sets h.Binary and, unless no jailer is wanted, h.Jailer.
func (h *host) findPrograms() error {
	monitor := cmp.Or(h.Binary, "firecracker")
	var found bool
	if h.Binary, found = lookPath(monitor); !found {
		return &provider.Obstacle{Reason: monitor + " is not installed", Remedy: installFirecracker}
	}
	if h.WithoutJailer {
		return nil
	}
	jailer := cmp.Or(h.Jailer, "jailer")
	candidates := []string{jailer}
	if h.Jailer == "" {
		candidates = []string{filepath.Join(filepath.Dir(h.Binary), jailer), jailer}
	}
	if h.Jailer, found = lookPath(candidates...); !found {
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

// findKernel sets h.Kernel. It needs h.Binary.
func (h *host) findKernel() error {
	if named := cmp.Or(h.Kernel, os.Getenv("SANDBOX_KERNEL")); named != "" {
		var err error
		if h.Kernel, err = hostfs.Resolve(named); err != nil {
			return &provider.Obstacle{Reason: "there is no kernel at " + named, Remedy: installKernel}
		}
		return nil
	}
	for _, path := range kernelCandidates(filepath.Dir(h.Binary)) {
		if unix.Access(path, unix.R_OK) == nil && !strings.HasSuffix(path, ".config") {
			h.Kernel = path
			return nil
		}
	}
	return &provider.Obstacle{
		Reason: "there is no readable kernel in /boot or beside firecracker",
		Remedy: installKernel,
	}
}

// kernelCandidates lists where a kernel may be, best first: in the monitor's directory, then the running kernel, and
// then the others in /boot. An error only shortens the list.
func kernelCandidates(monitorDir string) []string {
	var paths []string
	beside, _ := fs.Glob(os.DirFS(monitorDir), "vmlinux*")
	for _, name := range beside {
		paths = append(paths, filepath.Join(monitorDir, name))
	}
	var running unix.Utsname
	_ = unix.Uname(&running)
	paths = append(paths, "/boot/vmlinuz-"+unix.ByteSliceToString(running.Release[:]))
	installed, _ := filepath.Glob("/boot/vmlinu[xz]-*")
	slices.Reverse(installed)
	return append(paths, installed...)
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

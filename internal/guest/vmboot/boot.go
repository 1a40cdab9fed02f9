//go:build linux

package vmboot

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
)

// deviceTimeout is how long a driver may take to present a device.
const deviceTimeout = 10 * time.Second

// Run is process 1 of a virtual machine. When Run returns, the machine must end.
func Run(cfg bootconfig.Config) error {
	if _, err := os.Stat(bootconfig.ModulesDir); err != nil || os.Getpid() != 1 {
		return errors.New("refusing to boot outside an initramfs")
	}
	unix.Umask(0o022)
	if err := mount("devtmpfs", "/dev", 0, ""); err != nil {
		return err
	}
	if err := loadModules(cfg); err != nil {
		return err
	}
	accept, err := listen(cfg.Channel)
	if err != nil {
		return err
	}
	layers, err := newLayers(cfg)
	if err != nil {
		return err
	}
	if cfg.OnlyChanges {
		salvaged, err := openSalvage(layers)
		if err != nil {
			return err
		}
		return serve(accept, guest.Options{Layers: salvaged})
	}
	return runWorkload(cfg, layers, accept)
}

// runWorkload sets up the guest's root, and serves the host until the host disconnects.
func runWorkload(cfg bootconfig.Config, layers *layers, accept acceptFunc) error {
	disk, err := mountChanges()
	if err != nil {
		return err
	}
	if err := layers.enterRoot(disk); err != nil {
		return err
	}
	if err := setUpSystem(cfg); err != nil {
		return err
	}
	cgroup, err := newCgroup(cfg)
	if err != nil {
		return err
	}
	opts := guest.Options{
		Cgroup: cgroup, NoNewPrivileges: !cfg.AllowNewPrivileges, OwnKernel: true, Layers: layers, Disk: disk,
		Reconnect: accept.orGiveUp, Containers: cfg.Containers,
	}
	if cfg.Containers {
		if opts.CommandCgroup, err = delegateCgroup(); err != nil {
			return err
		}
		if err := layers.showAgent(); err != nil {
			return err
		}
	}
	serveErr := serve(accept, opts)
	syncErr := disk.killAndSync()
	return errors.Join(serveErr, syncErr)
}

// setUpSystem does what a container runtime does for a container.
func setUpSystem(cfg bootconfig.Config) error {
	if err := mountSystem(cfg); err != nil {
		return err
	}
	if err := stub.ResizeSharedMemory(stub.SharedMemoryDir, cfg.Memory); err != nil {
		return err
	}
	if err := stub.RaiseLoopback(); err != nil {
		return err
	}
	if err := unix.Sethostname([]byte(stub.Hostname)); err != nil {
		return err
	}
	return syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: stub.MaxOpenFiles, Max: stub.MaxOpenFiles})
}

// serve waits for the host, and runs the agent.
func serve(accept acceptFunc, opts guest.Options) error {
	conn, err := accept()
	if err != nil {
		return err
	}
	return guest.Serve(conn, opts)
}

// lacksDriver explains an error that a missing driver causes.
func lacksDriver(name string, symptom error) error {
	return fmt.Errorf("the kernel lacks %s: %w", name, symptom)
}

// loadModules loads the modules of the initramfs in order. It then deletes them, since they take the guest's memory.
func loadModules(cfg bootconfig.Config) error {
	if err := loadModulesIn(bootconfig.ModulesDir); err != nil {
		return err
	}
	if cfg.Containers {
		return loadModulesIn(bootconfig.ContainerModulesDir)
	}
	return os.RemoveAll(bootconfig.ContainerModulesDir)
}

// loadModulesIn is loadModules for one directory.
func loadModulesIn(dir string) error {
	paths, err := filepath.Glob(dir + "/*")
	if err != nil {
		return err
	}
	for _, path := range paths {
		if err := loadModule(path); err != nil {
			return fmt.Errorf("load %s: %w", filepath.Base(path), err)
		}
	}
	return os.RemoveAll(dir)
}

func loadModule(path string) error {
	module, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	// A driver whose hardware is absent fails with ENODEV. If the driver matters, a later step reports it missing.
	if err := unix.InitModule(module, ""); !errors.Is(err, unix.ENODEV) {
		return err
	}
	return nil
}

// awaitDevice opens a device that its driver may still be setting up. If none appears, the error blames drivers.
func awaitDevice(path string, flag int, drivers string) (*os.File, error) {
	deadline := time.Now().Add(deviceTimeout)
	for {
		device, err := os.OpenFile(path, flag, 0)
		if err == nil {
			return device, nil
		}
		if time.Now().After(deadline) {
			return nil, lacksDriver(drivers, err)
		}
		time.Sleep(time.Millisecond)
	}
}

//go:build linux

package vmboot

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/handover"
	"github.com/sandbox/sandbox/internal/proto/stub"
)

const deviceWait = 10 * time.Second

// Run is process 1 of a virtual machine. When it returns, the machine must end.
func Run(cfg bootconfig.Config) error {
	if _, err := os.Stat(bootconfig.ModulesDir); err != nil || os.Getpid() != 1 {
		return errors.New("refusing to boot outside an initramfs")
	}
	unix.Umask(0o022)
	if err := errors.Join(mount("devtmpfs", "/dev", 0, ""), loadModules()); err != nil {
		return err
	}
	connect, err := listen(cfg.Channel)
	if err != nil {
		return err
	}
	layers, err := newLayers(cfg)
	if err != nil {
		return err
	}
	if cfg.OnlyChanges {
		remains, err := openRemains(layers)
		if err != nil {
			return err
		}
		return serve(connect, guest.Options{Layers: remains})
	}
	disk, err := mountChanges()
	if err != nil {
		return err
	}
	if err := layers.enterRoot(disk); err != nil {
		return err
	}
	workload, err := newCgroup(cfg)
	if err != nil {
		return err
	}
	err = errors.Join(mountSystem(), stub.RaiseLoopback(), unix.Sethostname([]byte(stub.Hostname)),
		syscall.Setrlimit(unix.RLIMIT_NOFILE, &syscall.Rlimit{Cur: stub.MaxOpenFiles, Max: stub.MaxOpenFiles}))
	if err != nil {
		return err
	}
	err = serve(connect, guest.Options{
		Cgroup: workload, NoNewPrivileges: !cfg.AllowNewPrivileges, OwnKernel: true, Layers: layers, Disk: disk,
	})
	return errors.Join(err, disk.writeOut())
}

func serve(connect func() (io.ReadWriter, error), opts guest.Options) error {
	conn, err := connect()
	if err != nil {
		return err
	}
	return guest.Serve(conn, opts)
}

func lacksDriver(name string, symptom error) error {
	return fmt.Errorf("the kernel lacks %s: %w", name, symptom)
}

func loadModules() error {
	modules, err := filepath.Glob(bootconfig.ModulesDir + "/*")
	for _, path := range modules {
		module, readErr := os.ReadFile(path)
		// A driver for hardware that is absent says ENODEV; one that matters is missed later.
		if loadErr := unix.InitModule(module, ""); readErr != nil || loadErr != nil && !errors.Is(loadErr, unix.ENODEV) {
			return fmt.Errorf("load %s: %w", filepath.Base(path), errors.Join(readErr, loadErr))
		}
	}
	return errors.Join(err, os.RemoveAll(bootconfig.ModulesDir)) // it takes the guest's memory
}

// awaitDevice opens one, which its driver may still be setting up.
func awaitDevice(path string, flag int, drivers string) (device *os.File, err error) {
	for deadline := time.Now().Add(deviceWait); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if device, err = os.OpenFile(path, flag, 0); err == nil {
			return device, nil
		}
	}
	return nil, lacksDriver(drivers, err)
}

// listen returns a function that waits for the host.
func listen(channel string) (func() (io.ReadWriter, error), error) {
	if channel != "" {
		port, err := awaitDevice(channel, os.O_RDWR, "virtio_console")
		return func() (io.ReadWriter, error) { return port, nil }, err
	}
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err == nil {
		err = errors.Join(unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: bootconfig.Port}), unix.Listen(listener, 1))
	}
	if err != nil {
		return nil, lacksDriver("vmw_vsock_virtio_transport", err)
	}
	accept := func() (io.ReadWriteCloser, error) {
		for {
			conn, from, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			switch peer, _ := from.(*unix.SockaddrVM); {
			case errors.Is(err, unix.EINTR), errors.Is(err, unix.ECONNABORTED):
			case err != nil:
				return nil, err
			case peer != nil && peer.CID == unix.VMADDR_CID_HOST:
				return os.NewFile(uintptr(conn), "host"), nil
			default:
				unix.Close(conn) // the workload's
			}
		}
	}
	return func() (io.ReadWriter, error) {
		conn, err := accept()
		if err != nil {
			return nil, err
		}
		return handover.Follow(conn, accept), nil
	}, nil
}

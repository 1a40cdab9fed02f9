//go:build linux

package vmboot

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/tree"
	"github.com/sandbox/sandbox/provider"
)

// changesDir is where the first disk is mounted.
const changesDir = "/a"

// layers mounts overlays from a thread that stays in the initramfs, where the
// disks are, after the rest of the agent has entered the guest's root.
type layers struct {
	jobs chan func()
	// firstSlot is the disk for layer 1.
	firstSlot int
}

func newLayers(cfg Config) (*layers, error) {
	l := &layers{jobs: make(chan func()), firstSlot: 1 + len(cfg.LayersPerDisk)}
	go func() {
		runtime.LockOSThread()
		for job := range l.jobs {
			job()
		}
	}()
	return l, l.outside(func() error { return unix.Unshare(unix.CLONE_FS) })
}

func (l *layers) outside(job func() error) error {
	result := make(chan error)
	l.jobs <- func() { result <- job() }
	return <-result
}

func upperOf(n int) string { return fmt.Sprint(changesDir, "/", n) }

// mountOverlay gives the top the attributes of model, if that is set.
func mountOverlay(n int, target string, lowers []string, model string) error {
	upper := upperOf(n)
	err := errors.Join(os.Mkdir(upper, 0o755), os.Mkdir(upper+".work", 0o700))
	if err == nil && model != "" {
		err = tree.Imitate(upper, model)
	}
	if err != nil {
		return err
	}
	return mount("overlay", target, unix.MS_NODEV,
		fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%[2]s.work,index=off,metacopy=off,userxattr", strings.Join(lowers, ":"), upper))
}

func (l *layers) Upper(n int) (upper *os.Root, err error) {
	err = l.outside(func() error {
		upper, err = os.OpenRoot(upperOf(n))
		return err
	})
	return upper, err
}

func (l *layers) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	upper, err := l.Upper(n)
	if err != nil {
		return err
	}
	defer upper.Close()
	return (&tree.Walker{Upper: true}).Walk(ctx, upper, w)
}

func (l *layers) Mount(n int, at string) error {
	target, err := unix.Open(at, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	return l.outside(func() error {
		slot, staged := l.firstSlot+n-1, fmt.Sprint("/mount", n)
		if err := awaitContents(slot); err != nil {
			return err
		}
		disk, err := mountDisk(slot, unix.MS_RDONLY, "")
		if err != nil {
			return err
		}
		defer unix.Unmount(disk, unix.MNT_DETACH) //nolint:errcheck // the overlay holds its own
		if err = mountOverlay(n, staged, []string{disk + "/0"}, disk+"/0"); err == nil {
			err = unix.MoveMount(unix.AT_FDCWD, staged, target, "", unix.MOVE_MOUNT_T_EMPTY_PATH)
		}
		if err != nil {
			_ = unix.Unmount(staged, unix.MNT_DETACH) // it may not have come to that
			return errors.Join(err, os.RemoveAll(upperOf(n)), os.RemoveAll(upperOf(n)+".work"))
		}
		return nil
	})
}

// awaitContents waits for the driver to notice that the host has filled a slot.
func awaitContents(slot int) error {
	device, err := awaitDevice(devicePath(slot), os.O_RDONLY, "virtio_blk")
	if err != nil {
		return err
	}
	defer device.Close()
	for deadline := time.Now().Add(deviceWait); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if size, err := device.Seek(0, io.SeekEnd); err != nil || size > EmptySlot {
			return err
		}
	}
	return errors.New("its disk did not arrive")
}

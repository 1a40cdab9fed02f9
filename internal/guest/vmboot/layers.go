//go:build linux

package vmboot

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// stubDir holds the layer of package stub. It is on the changes disk, since a salvage must find the very inodes that
// an overlay's extended attributes refer to.
const stubDir = changesDir + "/stub"

// upperDir, workDir and mergedDir are the directories of layer n's overlay, as paths in the initramfs.
func upperDir(n int) string  { return fmt.Sprint(changesDir, "/", n) }
func workDir(n int) string   { return upperDir(n) + ".work" }
func mergedDir(n int) string { return fmt.Sprint("/merged", n) }

// layers implements guest.Layers. It mounts overlays from a thread that stays in the initramfs, where the disks are
// mounted, after the rest of the agent has entered the guest's root.
type layers struct {
	// jobs run on that thread.
	jobs chan func()
	cfg  bootconfig.Config
	disk changesDisk // set by enterRoot
}

// newLayers starts the thread, and gives it a root directory of its own.
func newLayers(cfg bootconfig.Config) (*layers, error) {
	l := &layers{jobs: make(chan func()), cfg: cfg}
	go func() {
		runtime.LockOSThread()
		for job := range l.jobs {
			job()
		}
	}()
	return l, l.inInitramfs(func() error { return unix.Unshare(unix.CLONE_FS) })
}

// inInitramfs runs job on the thread whose root is the initramfs, and waits for it.
func (l *layers) inInitramfs(job func() error) error {
	result := make(chan error)
	l.jobs <- func() { result <- job() }
	return <-result
}

// disksOf returns the indexes of the read-only disks under layer n.
func (l *layers) disksOf(n int) (disks []int) {
	if n > 0 {
		return []int{len(l.cfg.LayersPerDisk) + n}
	}
	for i := range l.cfg.LayersPerDisk {
		disks = append(disks, 1+i)
	}
	return disks
}

// lowersOf returns the lower directories of layer n's overlay, topmost first. In the root, the stub lies over the
// image, but under a snapshot's changes.
func (l *layers) lowersOf(n int) (lowers []string) {
	if n > 0 {
		return []string{diskDir(l.disksOf(n)[0]) + "/0"}
	}
	for i, count := range l.cfg.LayersPerDisk {
		for layer := range count {
			lowers = append(lowers, diskDir(1+i)+"/"+strconv.Itoa(layer))
		}
	}
	slices.Reverse(lowers)
	if l.cfg.HasBase {
		return slices.Insert(lowers, 1, stubDir)
	}
	return slices.Insert(lowers, 0, stubDir)
}

// mountLowers mounts the read-only disks under layer n.
func (l *layers) mountLowers(n int) error {
	for _, index := range l.disksOf(n) {
		at := l.placeOf(index)
		if err := at.addPartition(); err != nil {
			return err
		}
		if err := mountDevice(at.path(), diskDir(index), unix.MS_RDONLY, ""); err != nil {
			return err
		}
	}
	return nil
}

// create mounts a new layer n at mergedDir(n), where nothing else is ever mounted.
func (l *layers) create(n int) error {
	if err := l.mountLowers(n); err != nil {
		return err
	}
	if err := os.Mkdir(upperDir(n), 0o755); err != nil {
		return err
	}
	if err := os.Mkdir(workDir(n), 0o700); err != nil {
		return err
	}
	if n > 0 || l.cfg.HasBase { // an overlay's top directory shows the upper directory's owner and mode
		if err := tree.CopyDirAttributes(upperDir(n), l.lowersOf(n)[0]); err != nil {
			return err
		}
	}
	if err := l.mountOverlay(n); err != nil {
		return err
	}
	return l.disk.Sync() // so that a salvage finds the layer, however soon the machine ends
}

// mountOverlay mounts the overlay of layer n, whose directories must exist.
func (l *layers) mountOverlay(n int) error {
	options := fmt.Sprintf("lowerdir=%s,upperdir=%s,workdir=%s,%s",
		strings.Join(l.lowersOf(n), ":"), upperDir(n), workDir(n), tree.TrustedOverlay)
	if err := mount("overlay", mergedDir(n), unix.MS_NODEV, options); err != nil {
		return err
	}
	// On a full disk the kernel settles for a read-only overlay, which ignores the index of hard links.
	var stat unix.Statfs_t
	if err := unix.Statfs(mergedDir(n), &stat); err != nil {
		return err
	}
	if stat.Flags&unix.ST_RDONLY != 0 {
		return fmt.Errorf("mount layer %d: %w", n, unix.ENOSPC)
	}
	return nil
}

// enterRoot creates layer 0, and makes that the root directory of the agent.
func (l *layers) enterRoot(disk changesDisk) error {
	l.disk = disk
	if err := stub.Write(stubDir, 0); err != nil {
		return err
	}
	if err := l.create(0); err != nil {
		return err
	}
	if err := mountFrom(mergedDir(0), "", "/rootfs", unix.MS_BIND, ""); err != nil {
		return err
	}
	if err := os.Chdir("/rootfs"); err != nil {
		return err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return err
	}
	return os.Chdir("/")
}

// Mount creates layer n over the disk that the host has put in slot n, and binds the layer at the directory at.
func (l *layers) Mount(n int, at string) error {
	target, err := unix.Open(at, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	return l.inInitramfs(func() error {
		slot := l.disksOf(n)[0]
		if err := l.placeOf(slot).awaitContents(); err != nil {
			return err
		}
		if err := l.create(n); err != nil {
			return errors.Join(err, discardLayer(n, slot))
		}
		if err := bindOnto(mergedDir(n), target); err != nil {
			return errors.Join(err, discardLayer(n, slot))
		}
		return nil
	})
}

// discardLayer undoes a failed Mount, since the next mount gets the same number.
func discardLayer(n, slot int) error {
	// The failure may have come before either of these was mounted.
	_ = unix.Unmount(mergedDir(n), unix.MNT_DETACH)
	_ = unix.Unmount(diskDir(slot), unix.MNT_DETACH)
	upperErr := os.RemoveAll(upperDir(n))
	workErr := os.RemoveAll(workDir(n))
	return errors.Join(upperErr, workErr)
}

// bindOnto binds the directory source onto the open directory target, which may be under another root.
func bindOnto(source string, target int) error {
	clone, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(clone)
	return unix.MoveMount(clone, "", target, "", unix.MOVE_MOUNT_F_EMPTY_PATH|unix.MOVE_MOUNT_T_EMPTY_PATH)
}

// openRoot opens a directory of the initramfs, for use from any thread.
func (l *layers) openRoot(dir string) (root *os.Root, err error) {
	err = l.inInitramfs(func() error {
		root, err = os.OpenRoot(dir)
		return err
	})
	return root, err
}

// Changes writes what the guest has changed in layer n.
func (l *layers) Changes(ctx context.Context, n int, w provider.TreeWriter) error {
	return l.walk(ctx, n, l.lowersOf(n), func() (*os.Root, error) { return l.openRoot(mergedDir(n)) }, w)
}

// walk writes the changes in layer n. See [tree.Overlay] for lowers and merged.
func (l *layers) walk(
	ctx context.Context, n int, lowers []string, merged func() (*os.Root, error), w provider.TreeWriter,
) error {
	var roots []*os.Root
	for _, dir := range append([]string{upperDir(n), workDir(n)}, lowers...) {
		root, err := l.openRoot(dir)
		if err != nil {
			return err
		}
		defer root.Close()
		roots = append(roots, root)
	}
	overlay := tree.Overlay{Upper: roots[0], Work: roots[1], Merged: merged}
	if len(lowers) > 0 {
		overlay.Lowers = roots[2:]
	}
	return new(tree.Walker).WalkOverlay(ctx, overlay, w)
}

package firecracker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/provider"
)

// A running machine cannot gain a device, so it boots with slots for its mounts. It has too few interrupts for a slot
// each, so the mounts from the last slot on share that one, as [bootconfig.Config.Slots] describes.

// sharedSlotFile, in the work directory, has a copy of each disk that shares the last slot, once there are two.
const sharedSlotFile = "shared-slot"

// slots returns how many disks the machine has for mounts.
func (m *machine) slots() int { return cmp.Or(m.Slots, min(maxSlots, maxDisks-len(m.layers))) }

// setSlots gives a machine that has not booted that many slots.
func (m *machine) setSlots(n int) { m.Slots, m.boot.Slots = n, n }

// checkRoomFor returns a [provider.ErrLimit] if the machine cannot have that many mounts.
func (m *machine) checkRoomFor(mounts int) error {
	if mounts > m.slots() && m.Slots == 0 {
		return fmt.Errorf("%w: this microVM, which an earlier release booted, has room for %d mounts",
			provider.ErrLimit, m.slots())
	}
	return nil
}

// slotFiles returns the file in each slot that is in use, when the machine has the disks mounted.
func (m *machine) slotFiles(mounted []disk.Layers) (paths []string) {
	for _, d := range mounted {
		paths = append(paths, d.Path)
	}
	if len(paths) > m.slots() {
		return append(paths[:m.slots()-1], filepath.Join(m.workDir(), sharedSlotFile))
	}
	return paths
}

// shareSlot brings sharedSlotFile up to date with mounted, if that is needed. The last disk may take the place of one
// whose mount failed.
func (m *machine) shareSlot(ctx context.Context, mounted []disk.Layers) error {
	if len(mounted) <= m.slots() {
		return nil
	}
	file, err := os.OpenFile(filepath.Join(m.workDir(), sharedSlotFile), os.O_WRONLY|os.O_CREATE, 0o644)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := file.Chmod(0o644); err != nil { // the monitor has another user id, whatever the umask was
		return err
	}
	info, err := file.Stat()
	if err != nil {
		return err
	}
	// The parts that are complete stay as they are, since the guest may be reading them.
	sharing := mounted[m.slots()-1:]
	for part := min(int(info.Size()/bootconfig.PartSize), len(sharing)-1); part < len(sharing); part++ {
		if err := writePart(ctx, file, int64(part)*bootconfig.PartSize, sharing[part].Path); err != nil {
			return err
		}
	}
	return file.Sync() // a salvage needs it
}

// writePart replaces all of file from start on with the disk at path. Only then does it give file a whole part more.
func writePart(ctx context.Context, file *os.File, start int64, path string) error {
	source, err := os.Open(path)
	if err != nil {
		return err
	}
	defer source.Close()
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if info.Size() >= bootconfig.PartSize {
		return fmt.Errorf("%w: a mount that shares a disk must be under %d GiB", provider.ErrLimit, bootconfig.PartSize>>30)
	}
	if err := file.Truncate(start); err != nil {
		return err
	}
	for offset := int64(0); ctx.Err() == nil; {
		offset, err = copyNextData(file, start, source, offset)
		if errors.Is(err, unix.ENXIO) { // there is no more
			return file.Truncate(start + bootconfig.PartSize)
		}
		if err != nil {
			return err
		}
	}
	return ctx.Err()
}

// copyNextData copies some of the first data at or after offset in source to the same place after start in file, and
// returns where it stopped. The kernel makes the copy, and shares the blocks if the filesystem can.
func copyNextData(file *os.File, start int64, source *os.File, offset int64) (end int64, _ error) {
	const mostAtOnce = 64 << 20
	offset, err := source.Seek(offset, unix.SEEK_DATA)
	if err != nil {
		return 0, err
	}
	if end, err = source.Seek(offset, unix.SEEK_HOLE); err != nil {
		return 0, err
	}
	if _, err := source.Seek(offset, io.SeekStart); err != nil {
		return 0, err
	}
	if _, err := file.Seek(start+offset, io.SeekStart); err != nil {
		return 0, err
	}
	n, err := io.CopyN(file, source, min(end-offset, mostAtOnce))
	return offset + n, err
}

//go:build linux

package container

import (
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/intercept"
)

// KeepsRoot reports whether the changes to the image must be as safe, and as exact, as those in a mount.
func (l *Launch) KeepsRoot() bool { return l.Config.KeepsRoot || l.Config.Base != "" }

// RuntimeKeeps reports whether the runtime, and not the supervisor, holds the changes of a layer.
func (l *Launch) RuntimeKeeps(layer int) bool {
	if layer == 0 {
		return l.Plan.RuntimeKeepsRoot
	}
	return l.RuntimeKeepsMounts
}

// CanMountDisk reports whether the host has what a disk image needs.
func (h Host) CanMountDisk() bool {
	if _, err := disk.Formatter(); err != nil || !h.Privileged {
		return false
	}
	control, err := os.OpenFile("/dev/loop-control", os.O_RDWR, 0)
	if err != nil {
		return false
	}
	control.Close()
	return true
}

// PlaceChanges plans where the guest's writes go: to a disk image of the size of its disk limit if onDisk is set, and
// otherwise to a directory of the host.
func (l *Launch) PlaceChanges(onDisk bool) error {
	l.Plan.Trusted = l.Privileged
	if onDisk {
		l.Plan.Disk = filepath.Join(l.Config.Dirs.Work, "disk")
		return nil
	}
	l.Plan.Upper = filepath.Join(l.Config.Dirs.Work, "changes")
	if err := os.Mkdir(l.Plan.Upper, 0o700); err != nil || l.Plan.FirstID == 0 {
		return err
	}
	// A save reads the directory through a mount that knows the guest's ids alone.
	return os.Chown(l.Plan.Upper, l.Plan.FirstID, l.Plan.FirstID)
}

// InterceptChanges puts what the guest writes in a directory of the host, and has the supervisor hold that to the disk
// limit and, without root, keep its owners. It is for gVisor alone.
func (l *Launch) InterceptChanges() error {
	l.Plan.Intercept = &intercept.Config{Limit: l.Config.Limits.Disk, Rootless: !l.Privileged}
	l.Plan.OwnerMarks = !l.Privileged
	return l.PlaceChanges(false)
}

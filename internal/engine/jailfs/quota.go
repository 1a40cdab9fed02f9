package jailfs

import (
	"os"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// entryCost is charged for every name, since each takes a block or an inode.
const entryCost = 4096

// A quota counts the names in the layers, and the apparent size of their files.
type quota struct{ limit, used int64 }

// chargeLocked counts bytes against the quota, or returns ErrNoSpace. Binds are not counted.
func (fsys *FS) chargeLocked(m *mount, bytes int64) error {
	if !m.private {
		return nil
	}
	if q := &fsys.quota; q.limit > 0 && bytes > q.limit-q.used {
		return provider.ErrNoSpace
	}
	fsys.quota.used += bytes
	return nil
}

func (fsys *FS) refundLocked(m *mount, bytes int64) {
	if m.private {
		fsys.quota.used -= bytes
	}
}

// unlinked accounts for the loss of a name. Contents take space until the last
// name has gone and the last open file is closed.
func (fsys *FS) noteUnlinkedLocked(p location) {
	fsys.refundLocked(p.mount, entryCost)
	if !p.info.Mode().IsRegular() || fileops.HasOtherNames(p.info) {
		return
	}
	isOpen := false
	for file := range fsys.open {
		if os.SameFile(file.identity, p.info) {
			file.isUnlinked = true
			isOpen = true
		}
	}
	if !isOpen {
		fsys.refundLocked(p.mount, p.info.Size())
	}
}

// noteClosedLocked refunds the contents of an unlinked file when its last descriptor has left fsys.open.
func (fsys *FS) noteClosedLocked(file *File) {
	if !file.isUnlinked {
		return
	}
	for other := range fsys.open {
		if os.SameFile(other.identity, file.identity) {
			return
		}
	}
	if info, err := file.host.Stat(); err == nil {
		fsys.refundLocked(file.mount, info.Size())
	}
}

// Used returns the bytes that count against the limit.
func (fsys *FS) Used() int64 {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	return fsys.quota.used
}

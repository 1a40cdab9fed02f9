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

func (fsys *FS) charge(m *mount, bytes int64) error {
	if !m.private {
		return nil
	}
	if q := &fsys.quota; q.limit > 0 && bytes > q.limit-q.used {
		return provider.ErrNoSpace
	}
	fsys.quota.used += bytes
	return nil
}

func (fsys *FS) refund(m *mount, bytes int64) {
	if m.private {
		fsys.quota.used -= bytes
	}
}

// unlinked accounts for the loss of a name. Contents take space until the last
// name has gone and the last open file is closed.
func (fsys *FS) unlinked(p place) {
	fsys.refund(p.mount, entryCost)
	if !p.info.Mode().IsRegular() || fileops.HasOtherNames(p.info) {
		return
	}
	isOpen := false
	for file := range fsys.open {
		if os.SameFile(file.identity, p.info) {
			file.nameless, isOpen = true, true
		}
	}
	if !isOpen {
		fsys.refund(p.mount, p.info.Size())
	}
}

// closing accounts for a file that has left fsys.open.
func (fsys *FS) closing(file *File) {
	if !file.nameless {
		return
	}
	for other := range fsys.open {
		if os.SameFile(other.identity, file.identity) {
			return
		}
	}
	if info, err := file.host.Stat(); err == nil {
		fsys.refund(file.mount, info.Size())
	}
}

// Used is the bytes that count against the limit.
func (fsys *FS) Used() int64 {
	fsys.mu.Lock()
	defer fsys.mu.Unlock()
	return fsys.quota.used
}

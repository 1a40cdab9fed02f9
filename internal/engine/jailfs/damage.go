package jailfs

import (
	"fmt"
	"os"
	"syscall"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

// The host's kernel writes a file out some time after the guest's write has succeeded. If that fails and the guest
// never syncs, nobody is told, and the file later reads as zeros or as older data. Such a file is called damaged,
// and a save checks each file for damage.

var errDamaged = fmt.Errorf("the host's disk failed to write the file: %w", syscall.EIO)

// A damageFilter passes a layer's entries on, and reports each damaged file as omitted.
type damageFilter struct {
	to    provider.TreeWriter
	mount *mount
	// omitted holds the paths omitted so far, so that their hard links are omitted too. isOmitting says that the
	// current file is omitted.
	omitted    map[string]bool
	isOmitting bool
}

func (d *damageFilter) Entry(e provider.Entry) error {
	isFile := e.Mode.IsRegular() && e.SameAs == "" && e.Omitted == nil && !e.Removed
	d.isOmitting = d.omitted[e.SameAs] || isFile && d.mount.isDamaged(e)
	if !d.isOmitting {
		return d.to.Entry(e)
	}
	if d.omitted == nil {
		d.omitted = map[string]bool{}
	}
	d.omitted[e.Path] = true
	return d.to.Entry(provider.Entry{Path: e.Path, Omitted: errDamaged})
}

func (d *damageFilter) Data(p []byte) error {
	if d.isOmitting {
		return nil
	}
	return d.to.Data(p)
}

func (d *damageFilter) Hole(size int64) error {
	if d.isOmitting {
		return nil
	}
	return d.to.Hole(size)
}

// damageKey identifies one version of a file, so that a file which the guest writes again is no longer damaged.
func damageKey(e provider.Entry) string { return fmt.Sprint(e.ModTime.UnixNano(), " ", e.Path) }

// isDamaged reports whether the file of e is damaged. It remembers what it finds, since the kernel reports each
// failure only once.
func (m *mount) isDamaged(e provider.Entry) bool {
	m.damagedMu.Lock()
	defer m.damagedMu.Unlock()
	key := damageKey(e)
	if m.damaged[key] {
		return true
	}
	file, err := m.OpenFile(e.Path, os.O_RDONLY|fileops.NonBlock, 0)
	if err != nil {
		return false // the walker has the file open, and reports what it cannot read
	}
	defer file.Close()
	if !hasFailedWriteback(file) {
		return false
	}
	m.damaged[key] = true
	_ = m.journal.add(damagedRecord, key) // the disk may refuse this too
	return true
}

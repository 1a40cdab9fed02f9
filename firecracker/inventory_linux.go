package firecracker

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// inventoryFile holds a machine's inventory, in its work directory. A machine whose disk has no journal has none.
const inventoryFile = "disks.json"

// An inventory lists the read-only disks under a machine's changes. A salvage needs them,
// since a renamed directory or a hard link in the changes refers to what lies below.
type inventory struct {
	Layers []lowerDisk `json:"layers"`
	// HasBase says that the last of Layers is a snapshot of changes.
	HasBase bool        `json:"hasBase,omitzero"`
	Mounts  []lowerDisk `json:"mounts,omitzero"`
	// Slots is as in [hardware].
	Slots int `json:"slots,omitzero"`
}

// A lowerDisk says where to find one read-only disk.
type lowerDisk struct {
	// Link is the name of a hard link in the work directory, which keeps the disk if the cache drops it.
	Link string `json:"link"`
	// Cached is the disk's path in the cache, which is the only copy if the cache is on another filesystem.
	Cached string `json:"cached"`
	// Identity tells the disk from one that was built again, and Count is the number of its layers.
	Identity string `json:"identity"`
	Count    int    `json:"count"`
}

// keepDisks makes everything that a salvage needs outlast a power cut. It is called before the guest runs.
func (m *machine) keepDisks() error {
	changes, err := os.Open(m.changes)
	if err != nil {
		return err
	}
	defer changes.Close()
	if err := changes.Sync(); err != nil {
		return err
	}
	m.inventory.HasBase, m.inventory.Slots = m.boot.HasBase, m.Slots
	for i, layers := range m.layers {
		lower, err := m.link(layerFile(i), layers)
		if err != nil {
			return err
		}
		m.inventory.Layers = append(m.inventory.Layers, lower)
	}
	for i, mounted := range m.mounted {
		lower, err := m.link(slotID(i+1), mounted)
		if err != nil {
			return err
		}
		m.inventory.Mounts = append(m.inventory.Mounts, lower)
	}
	return m.writeInventory()
}

// keepMount adds the disk of mount n to the inventory, in place of the disk of any earlier attempt that failed.
func (m *machine) keepMount(n int, mounted disk.Layers) error {
	lower, err := m.link(slotID(n), mounted)
	if err != nil {
		return err
	}
	earlier := min(n-1, len(m.inventory.Mounts))
	m.inventory.Mounts = append(m.inventory.Mounts[:earlier], lower)
	return m.writeInventory()
}

func (m *machine) workDir() string { return filepath.Dir(m.changes) }

// link gives a cached disk a hard link in the work directory, if it can, and returns the disk's inventory entry.
func (m *machine) link(name string, cached disk.Layers) (lowerDisk, error) {
	link := filepath.Join(m.workDir(), name)
	_ = os.Remove(link)            // the name exists only after a mount that failed
	_ = os.Link(cached.Path, link) // without the link, a salvage uses the cache's copy
	identity, err := cached.Identity()
	return lowerDisk{Link: name, Cached: cached.Path, Identity: identity, Count: cached.Count}, err
}

// writeInventory stores the inventory. It syncs the work directory, and so the names of the disk and the links too.
func (m *machine) writeInventory() error {
	if !m.Journalled {
		return nil
	}
	text, err := json.Marshal(m.inventory)
	if err != nil {
		return err
	}
	return hostfs.WriteDurably(filepath.Join(m.workDir(), inventoryFile), text)
}

// readInventory reads the inventory in workDir. found is false for a machine whose disk has no journal.
func readInventory(workDir string) (list inventory, found bool, _ error) {
	path := filepath.Join(workDir, inventoryFile)
	text, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return list, false, nil
	}
	if err != nil {
		return list, false, err
	}
	if err := json.Unmarshal(text, &list); err != nil {
		return list, false, fmt.Errorf("%s: %w", path, err)
	}
	return list, true, nil
}

// find returns the very disk that the machine had, or else an empty slot. A disk that has been built again will not
// do, since the changes refer to its files by their inode numbers.
func (d lowerDisk) find(workDir string) disk.Layers {
	for _, path := range []string{filepath.Join(workDir, filepath.Base(d.Link)), d.Cached} {
		candidate := disk.Layers{Path: path, Count: d.Count}
		if identity, err := candidate.Identity(); err == nil && identity == d.Identity {
			return candidate
		}
	}
	return disk.Layers{Path: filepath.Join(workDir, emptyFile), Count: d.Count}
}

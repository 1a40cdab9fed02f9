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

// inventoryFile is in a sandbox's work directory, unless its disk has no journal.
const inventoryFile = "disks.json"

// An inventory lists the read-only disks under a machine's changes. A salvage needs them,
// since a renamed directory or a hard link in the changes refers to what lies below.
type inventory struct {
	Layers []lowerDisk `json:"layers"`
	// HasBase says that the last of Layers is a snapshot of changes.
	HasBase bool        `json:"hasBase,omitzero"`
	Mounts  []lowerDisk `json:"mounts,omitzero"`
}

type lowerDisk struct {
	// Link is the name of its hard link in the work directory, which stays when the cache's name goes.
	Link string `json:"link"`
	// Cached is its path in the cache. That must do if the cache is on another filesystem.
	Cached   string `json:"cached"`
	Identity string `json:"identity"`
	Count    int    `json:"count"`
}

// keepDisks makes all that a salvage needs outlast a power cut. It comes before the guest runs.
func (m *machine) keepDisks() error {
	changes, err := os.Open(m.changes)
	if err != nil {
		return err
	}
	defer changes.Close()
	if err := changes.Sync(); err != nil {
		return err
	}
	m.inventory.HasBase = m.boot.HasBase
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

// keepMount adds the disk of mount n, in place of that of an attempt that failed.
func (m *machine) keepMount(n int, mounted disk.Layers) error {
	lower, err := m.link(slotID(n), mounted)
	if err != nil {
		return err
	}
	earlier := m.inventory.Mounts[:min(n-1, len(m.inventory.Mounts))]
	m.inventory.Mounts = append(earlier, lower)
	return m.writeInventory()
}

func (m *machine) workDir() string { return filepath.Dir(m.changes) }

func (m *machine) link(name string, cached disk.Layers) (lowerDisk, error) {
	link := filepath.Join(m.workDir(), name)
	_ = os.Remove(link)            // there is one only after a mount that failed
	_ = os.Link(cached.Path, link) // without it, the cache's copy must do
	identity, err := cached.Identity()
	return lowerDisk{Link: name, Cached: cached.Path, Identity: identity, Count: cached.Count}, err
}

// writeInventory syncs the work directory too, and with it the names of the disk and the links.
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

// readInventory returns false for the work directory of a machine whose disk has no journal.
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

// find returns the very disk that the machine had, or else an empty slot. One that has been made
// again will not do, since the changes refer to its files by their inode numbers.
func (d lowerDisk) find(workDir string) disk.Layers {
	for _, path := range []string{filepath.Join(workDir, filepath.Base(d.Link)), d.Cached} {
		candidate := disk.Layers{Path: path, Count: d.Count}
		if identity, err := candidate.Identity(); err == nil && identity == d.Identity {
			return candidate
		}
	}
	return disk.Layers{Path: filepath.Join(workDir, emptyFile), Count: d.Count}
}

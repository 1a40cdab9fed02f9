package firecracker

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// Salvage gives access to the changes of a machine that has died. It boots a small machine to replay the disk's
// journal and read the disk. The host's kernel must never mount that disk, since a guest's kernel has written it.
func (e *engine) Salvage(ctx context.Context, id string, dirs provider.Dirs) (provider.Remains, error) {
	h, err := e.probed(dirs)
	if err != nil {
		return nil, err
	}
	cfg := provider.Config{ID: id, Dirs: dirs, Limits: provider.Limits{Memory: 64 << 20}}
	m, err := h.prepareSalvage(cfg)
	if err != nil {
		return nil, err
	}
	reader, err := h.boot(ctx, cfg, m)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(filepath.Join(dirs.Work, lostWritesFile)); err == nil {
		return incompleteRemains{reader}, nil
	}
	return reader, nil
}

// lostWritesFile is in the work directory of a machine that stopped because its disk refused a write.
const lostWritesFile = "lost-writes"

// errLostWrites wraps [provider.ErrLimit], since a later salvage can do no better.
var errLostWrites = fmt.Errorf("%w: the host's disk was full or failed", provider.ErrLimit)

// noteLostWrites creates lostWritesFile. The file is empty, so a full disk usually has room for it. If not, the
// sandbox's own error is the only report of the loss.
func noteLostWrites(workDir string) {
	_ = hostfs.WriteDurably(filepath.Join(workDir, lostWritesFile), nil)
}

// incompleteRemains are the remains of a machine that lost writes. They have every write that was acknowledged, and
// add an omitted entry to each layer, so that a save of them does not pass for complete.
type incompleteRemains struct{ provider.Remains }

func (r incompleteRemains) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	if err := r.Remains.Changes(ctx, layers); err != nil {
		return err
	}
	for _, w := range layers {
		if err := w.Entry(provider.Entry{Path: "(the last writes)", Omitted: errLostWrites}); err != nil {
			return err
		}
	}
	return nil
}

// prepareSalvage describes a machine that has the same disks, in the same order, as the last one in cfg.Dirs.Work.
func (h *host) prepareSalvage(cfg provider.Config) (*machine, error) {
	list, isJournalled, err := readInventory(cfg.Dirs.Work)
	if err != nil {
		return nil, err
	}
	var layers []disk.Layers
	for _, lower := range list.Layers {
		layers = append(layers, lower.find(cfg.Dirs.Work))
	}
	m, err := newMachine(cfg, layers, h.KernelArgs)
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat(m.changes); errors.Is(err, os.ErrNotExist) {
		return nil, provider.ErrNothingLeft
	}
	var mounted []disk.Layers
	for _, lower := range list.Mounts {
		mounted = append(mounted, lower.find(cfg.Dirs.Work))
	}
	m.setSlots(list.Slots)
	// The guest takes the disks that follow those in m.boot.LayersPerDisk for the slots.
	for _, path := range m.slotFiles(mounted) {
		m.layers = append(m.layers, disk.Layers{Path: path})
	}
	m.Slots = 0 // so that only the interrupts that are left get an empty one
	m.VCPUs = 1
	m.agent.Info.Dir = "/"
	m.boot.OnlyChanges = true
	m.boot.Unjournalled = !isJournalled
	m.boot.HasBase = list.HasBase
	return m, nil
}

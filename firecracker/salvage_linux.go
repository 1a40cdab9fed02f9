package firecracker

import (
	"context"
	"os"

	"github.com/sandbox/sandbox/provider"
)

// Salvage boots a small machine to read the disk, which the host's kernel must not
// mount: the guest's has written it.
func (e *engine) Salvage(ctx context.Context, id string, dirs provider.Dirs) (provider.Remains, error) {
	h, err := e.probed(dirs)
	if err != nil {
		return nil, err
	}
	cfg := provider.Config{ID: id, Dirs: dirs, Limits: provider.Limits{Memory: 64 << 20}}
	m, err := newMachine(cfg, nil, h.KernelArgs)
	if err != nil {
		return nil, err
	}
	disk, err := os.Stat(m.changes)
	if err != nil {
		return nil, err
	}
	m.VCPUs, m.diskSize, m.agent.Info.Dir, m.boot.OnlyChanges = 1, disk.Size(), "/", true
	reader, err := h.boot(ctx, cfg, m)
	if err != nil {
		return nil, err
	}
	return reader, nil
}

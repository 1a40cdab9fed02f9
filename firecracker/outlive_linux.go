package firecracker

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// machineRecordFile, in the work directory of a machine that has terms, holds a machineRecord.
const machineRecordFile = "machine.json"

// A machineRecord is what an adopter needs of a vm. A later release reads it, so no field changes its meaning.
type machineRecord struct {
	// Version and WithoutJailer are those that the machine was started with, whatever the adopter would use.
	Version       string
	WithoutJailer bool

	Hardware        hardware
	Disk            string
	Layers, Mounted []disk.Layers
	Inventory       inventory
	Plan            supervisor.Plan
	Group           *cgroup.Group
}

// SetTerms implements [provider.Outliver].
func (v *vm) SetTerms(ctx context.Context, asked provider.Terms) error {
	terms := supervisor.Terms{Terms: asked, AgentSocket: filepath.Join(v.plan.Jail.Dir, vsockSocket)}
	if asked.For == 0 {
		return v.supervisor.SetTerms(ctx, terms, nil)
	}
	if err := v.AwaitMemory(ctx); err != nil {
		return err
	}
	if err := v.AwaitSuccessors(ctx); err != nil {
		return err
	}
	record := machineRecord{
		Version: v.host.versionText, WithoutJailer: v.host.WithoutJailer, Hardware: v.hardware,
		Disk: v.changes, Layers: v.layers, Mounted: v.mounted, Inventory: v.inventory, Plan: v.plan, Group: v.group,
	}
	if err := supervisor.WriteRecord(v.plan.Work, machineRecordFile, record); err != nil {
		return err
	}
	return v.supervisor.SetTerms(ctx, terms, nil)
}

// Detach implements [provider.Outliver].
func (v *vm) Detach() {
	v.supervisor.LetGo()
	v.Close()
}

// Unowned implements [provider.Adopter].
func (*engine) Unowned(dirs provider.Dirs) provider.Unowned { return supervisor.Unowned(dirs.Work) }

// Adopt implements [provider.Adopter].
func (e *engine) Adopt(ctx context.Context, cfg provider.Config, info provider.Info) (provider.Instance, error) {
	probed, err := e.probed(cfg.Dirs)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, probed.BootTimeout)
	defer cancel()
	var record machineRecord
	if err := supervisor.ReadRecord(cfg.Dirs.Work, machineRecordFile, &record); err != nil {
		return nil, fmt.Errorf("read how the machine was started: %w", err)
	}
	v := record.vm(*probed, cfg)
	if v.supervisor, _, err = supervisor.Adopt(ctx, cfg.Dirs.Work, record.Plan.ExitSave); err != nil {
		return nil, err
	}
	console := readConsole(v.supervisor.Stream)
	stop := sync.OnceValue(func() error { return v.stopMonitor(console) })
	defer context.AfterFunc(console.open, cancel)()

	if err := v.connect(ctx, agent.Options{Info: info, Adopted: true, Stop: stop, Observe: cfg.Observe}); err != nil {
		_ = stop() // which leaves the machine running, and so has no cause to tell
		return nil, err
	}
	v.supervisor.Hold()
	v.tendDisk(cfg.KeepMark)
	return v, nil
}

// vm returns the recorded machine on the adopter's host, with no connection yet.
func (r machineRecord) vm(h host, cfg provider.Config) *vm {
	h.versionText, h.WithoutJailer = r.Version, r.WithoutJailer
	m := &machine{
		hardware: r.Hardware, limits: cfg.Limits,
		changes: r.Disk, layers: r.Layers, mounted: r.Mounted, inventory: r.Inventory,
		packer: disk.Packer{Dirs: cfg.Dirs, Agent: h.Agent, Privileged: hostfs.Privileged()},
	}
	return &vm{machine: m, host: &h, plan: r.Plan, group: r.Group}
}

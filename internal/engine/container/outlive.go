//go:build linux

package container

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"syscall"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// launchRecordFile, in the work directory of a sandbox that has terms, holds a launchRecord.
const launchRecordFile = "launch.json"

// A launchRecord is what an adopter needs of a [Launch]. A later release reads it, so no field changes its meaning.
type launchRecord struct {
	// Binary, Helper and Traits are those that the sandbox was started with, whatever has been installed since.
	Binary, Helper string
	Traits         Traits
	Runtime        []string
	Plan           supervisor.Plan
	// MutableImage is the directory of an image that can change, or empty.
	MutableImage string

	SharesKernel, AnnounceEdits, RuntimeKeepsMounts bool
	HasGofer                                        bool
	LimitsView                                      agent.LimitsView

	Mounts   []supervisor.Mount
	LastSlot int

	HostMemory, KillThreshold int64
	HostPids                  int
	Group                     *cgroup.Group
	// Uncontrolled are the controllers that Group lacks.
	Uncontrolled []cgroup.Controller
}

// SetTerms implements [provider.Outliver].
func (s *Sandbox) SetTerms(ctx context.Context, asked provider.Terms) error {
	l := s.Launch
	terms := supervisor.Terms{Terms: asked}
	if asked.For == 0 {
		return s.Supervisor.SetTerms(ctx, terms, nil)
	}
	if l.KillThreshold > 0 && !l.limiterHoldsMemory() {
		terms.KillThreshold, terms.Group = l.KillThreshold, s.group
	}
	if err := s.AwaitSuccessors(ctx); err != nil {
		return err
	}
	if err := supervisor.WriteRecord(l.Plan.Work, launchRecordFile, s.launchRecord()); err != nil {
		return err
	}
	var trace syscall.Conn
	if tracer, ok := s.tracer.(StreamTracer); ok {
		trace = tracer.Stream()
	}
	return s.Supervisor.SetTerms(ctx, terms, trace)
}

func (s *Sandbox) launchRecord() launchRecord {
	s.mountMu.Lock()
	defer s.mountMu.Unlock()
	l := s.Launch
	record := launchRecord{
		Binary: l.Binary, Helper: l.Helper, Traits: l.Traits, Runtime: l.Runtime, Plan: *l.Plan,
		SharesKernel: l.SharesKernel, AnnounceEdits: l.AnnounceEdits, RuntimeKeepsMounts: l.RuntimeKeepsMounts,
		LimitsView: l.LimitsView, Mounts: l.mounts, LastSlot: l.LastSlot, HasGofer: l.HasGofer,
		HostMemory: l.HostMemory, KillThreshold: l.KillThreshold, HostPids: l.HostPids,
		Group: s.group, Uncontrolled: slices.Collect(maps.Keys(l.cgroups.Missing)),
	}
	record.Plan.Config = nil // only the start needs it
	if l.image.Mutable {
		record.MutableImage = l.image.Layers[0]
	}
	return record
}

// launch undoes [Sandbox.launchRecord], on the adopter's host.
func (r launchRecord) launch(host Host, cfg provider.Config) *Launch {
	host.Binary, host.Helper, host.Traits, host.HasGofer = r.Binary, r.Helper, r.Traits, r.HasGofer
	host.cgroups.Missing = map[cgroup.Controller]error{}
	for _, controller := range r.Uncontrolled {
		host.cgroups.Missing[controller] = errors.New("the sandbox was started without it")
	}
	return &Launch{
		Host: host, Config: cfg, Plan: &r.Plan, Runtime: r.Runtime,
		SharesKernel: r.SharesKernel, AnnounceEdits: r.AnnounceEdits, RuntimeKeepsMounts: r.RuntimeKeepsMounts,
		LimitsView: r.LimitsView, mounts: r.Mounts, LastSlot: r.LastSlot,
		HostMemory: r.HostMemory, KillThreshold: r.KillThreshold, HostPids: r.HostPids,
		image: &image.Image{Layers: []string{r.MutableImage}, Mutable: r.MutableImage != ""},
	}
}

// Detach implements [provider.Outliver].
func (s *Sandbox) Detach() {
	s.Supervisor.LetGo()
	s.Close()
}

// Unowned implements [provider.Adopter].
func (*engine) Unowned(dirs provider.Dirs) provider.Unowned { return supervisor.Unowned(dirs.Work) }

// Adopt implements [provider.Adopter].
func (e *engine) Adopt(ctx context.Context, cfg provider.Config, info provider.Info) (provider.Instance, error) {
	host, err := e.probedHost(cfg.Dirs)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	var record launchRecord
	if err := supervisor.ReadRecord(cfg.Dirs.Work, launchRecordFile, &record); err != nil {
		return nil, fmt.Errorf("read how the sandbox was started: %w", err)
	}
	launch := record.launch(*host, cfg)
	process, trace, err := supervisor.Adopt(ctx, cfg.Dirs.Work, record.Plan.ExitSave)
	if err != nil {
		return nil, err
	}
	s := &Sandbox{Launch: launch, Supervisor: process, runtime: e.runtime, group: record.Group}
	if s.tracer, err = e.runtime.TraceAdopted(launch, trace); err != nil {
		process.Stop()
		return nil, err
	}
	s.watch = newMemoryWatch(launch, s.group, process)
	s.watch.survived.Store(int64(s.group.OOMKills()))

	s.Instance, err = agent.Connect(ctx, process.Stream, agent.Options{
		Info: info, Adopted: true, FindHoles: !launch.SharesKernel, OOMKills: s.watch.kills, Stop: s.stop,
	})
	if err != nil {
		return nil, err
	}
	if err := s.watch.start(s); err != nil {
		return nil, err
	}
	process.Hold()
	s.announceHostEdits()
	s.tracing = s.tracer.Begin(s)
	return s, nil
}

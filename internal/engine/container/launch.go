//go:build linux

package container

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// A Launch is everything that is decided before a sandbox starts. [Runtime.Adapt] completes it.
type Launch struct {
	Host
	Config provider.Config
	Spec   *specs.Spec
	Plan   *supervisor.Plan

	// Runtime is the binary with its global options, and Verb how it is to start
	// the guest, unless Adapt sets Plan.Command itself.
	Runtime, Verb []string
	// Resumed is the State of the checkpoint that Config.Resume names.
	Resumed json.RawMessage
	// SharesKernel says that a checkpoint depends on the host's kernel, since the guest's processes run on it.
	SharesKernel bool

	// LimitsView says who mounts the view of the guest's limits. The supervisor does so for the engine.
	LimitsView agent.LimitsView

	// Restored, if set, is called once the agent of a resumed guest has answered. The guest is still frozen.
	Restored func(context.Context, *Sandbox) error
	// AnnounceEdits says that the guest's kernel does not notice the host's changes in a bind.
	AnnounceEdits bool
	// SignalResizes says that the guest's kernel sends no SIGWINCH when a terminal is resized.
	SignalResizes bool

	// Caveats are added to those of the image.
	Caveats []string
	// RuntimeKeepsMounts says that the mounts are a part of the root that the runtime keeps. See
	// [supervisor.Plan.RuntimeKeepsRoot].
	RuntimeKeepsMounts bool
	// LastSlot is the highest [supervisor.Mount.Slot] that the guest has been given.
	LastSlot int
	// HostMemory and HostPids are the cgroup's limits, with the runtime's own needs.
	HostMemory int64
	HostPids   int
	// KillThreshold, if set, is the use of memory at which the host has the agent
	// kill a process, because the guest's kernel would not.
	KillThreshold int64

	image *image.Image
	// mounts are the guest's layers other than its root, in order. Only [Sandbox.Mount] adds to them.
	mounts []supervisor.Mount
	// isDiskSynced says that recordChanges has synced the new disk image.
	isDiskSynced bool
}

// Command returns the runtime's command for acting on this guest.
func (l *Launch) Command(args ...string) []string {
	return slices.Concat(l.Runtime, []string{"--root", supervisor.RuntimeRoot}, args, []string{l.Config.ID})
}

// newLaunch makes the OCI spec and the supervisor's plan for a sandbox, and has the runtime adapt them. For a resume,
// it also checks that the checkpoint can run on this host.
func (e *engine) newLaunch(
	ctx context.Context, host *Host, cfg provider.Config, img *image.Image, user string,
) (*Launch, error) {
	plan := &supervisor.Plan{
		Agent: host.agent, Work: cfg.Dirs.Work, ExitSave: supervisor.ExitSave{Mark: cfg.KeepMark},
		Layers: img.Layers, Base: cfg.Base, Binds: cfg.Binds, User: user,
	}
	for _, dir := range img.HostDirs {
		plan.HostDirs = append(plan.HostDirs, supervisor.HostDir(dir))
	}
	var resumed checkpointState
	if cfg.Resume != nil {
		if err := json.Unmarshal(cfg.Resume.State, &resumed); err != nil {
			return nil, err
		}
		plan.Memory = cfg.Resume.Dir
	}
	if host.Privileged {
		plan.FirstID = cmp.Or(resumed.FirstID, supervisor.RandomID()) // a checkpoint has its ids in it
	}
	spec, err := newSpec(ctx, cfg, plan.FirstID)
	if err != nil {
		return nil, err
	}
	launch := &Launch{
		Host: *host, Config: cfg, Spec: spec, Plan: plan, Verb: []string{"run"}, Resumed: resumed.Runtime, image: img,
	}
	if err := e.runtime.Adapt(launch); err != nil {
		return nil, err
	}
	launch.guardBinds()
	if err := launch.planLimits(); err != nil {
		return nil, err
	}
	if cfg.Resume != nil {
		have, err := launch.currentNeeds(ctx)
		if err != nil {
			return nil, err
		}
		if err := needs.Check(cfg.Resume.Needs, have); err != nil {
			return nil, err
		}
		if plan.GuestAgent, err = agentFor(resumed.Agent, host.agent, cfg); err != nil {
			return nil, err
		}
	}
	if plan.Command == nil {
		options := []string{"--detach", "--bundle", supervisor.Bundle, "--pid-file", supervisor.PIDFile}
		plan.Command = launch.Command(slices.Concat(launch.Verb, options)...)
	}
	launch.mounts = slices.Clone(plan.Mounts)
	plan.Config, err = json.Marshal(spec)
	return launch, err
}

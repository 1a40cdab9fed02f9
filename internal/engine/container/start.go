//go:build linux

package container

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/disk"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/needs"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// bootTimeout ends a boot that an image has stalled, as with a FIFO for /etc/passwd.
const bootTimeout = time.Minute

func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	host, err := e.probed(cfg.Dirs)
	if err != nil {
		return nil, err
	}
	for _, bind := range cfg.Binds {
		if err := supervisor.CheckVisible(bind.Host); err != nil {
			return nil, err
		}
	}
	img, err := image.Prepare(ctx, cfg)
	if err != nil {
		return nil, err
	}
	if err := supervisor.CheckVisible(img.Layers...); err != nil {
		return nil, err
	}
	guest, err := e.boot(ctx, host, cfg, img)
	if err != nil {
		return nil, err
	}
	return guest, nil
}

func (e *engine) boot(ctx context.Context, host *Host, cfg provider.Config, img *image.Image) (*Guest, error) {
	patience := bootTimeout
	if cfg.Resume != nil {
		patience *= 10
	}
	ctx, cancel := context.WithTimeoutCause(ctx, patience, fmt.Errorf("the guest did not start within %v", patience))
	defer cancel()
	info, env := img.Settle(cfg)
	info = describe(host, cfg, info)
	launch, err := e.plan(ctx, host, cfg, img, info.User)
	if err != nil {
		return nil, err
	}
	info.Caveats = append(info.Caveats, launch.Caveats...)
	info.VolatileRoot = launch.Plan.RuntimeKeepsRoot || launch.Plan.VolatileRoot
	tracer, err := e.tracer(launch)
	if err != nil {
		return nil, err
	}
	var group *cgroup.Group
	process, err := supervisor.LaunchDuring(launch.Plan, func() (err error) {
		if group, err = launch.createCgroup(); err == nil && launch.Plan.Disk != "" {
			err = disk.Create(ctx, launch.Plan.Disk, cfg.Limits.Disk, cfg.Dirs.Cache)
		}
		return err
	})
	if err != nil {
		tracer.End()
		return nil, err
	}

	watch := newMemoryWatch(launch, group, process)
	opts := agent.Options{
		Info: info, Env: env, Limits: cfg.Limits, OOMKills: watch.kills, Restored: cfg.Resume != nil, FindHoles: !launch.SharesKernel,
	}
	if launch.Plan.MarkTmp && cfg.Resume == nil {
		opts.Remove = []string{supervisor.TmpMarker}
	}
	opts.Stop = func() error {
		defer tracer.End()
		log := process.Stop()
		if err := watch.cause(); err != nil {
			return err
		}
		if log != "" {
			return errors.New(log)
		}
		return nil
	}
	// The kernel takes a while to set a first CPU limit, so that overlaps the boot.
	limited := make(chan error, 1)
	go func() { limited <- group.LimitCPU(bootCPUs(cfg.Limits.CPUs)) }()
	noted := make(chan error, 1)
	go func() { noted <- launch.notePlaces() }() // it waits for the host's disk, and no command runs before it ends
	instance, err := agent.Connect(ctx, process.Stream, opts)
	limitErr := errors.Join(<-limited, <-noted)
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	if limitErr == nil && cfg.Limits.CPUs != bootCPUs(cfg.Limits.CPUs) {
		limitErr = group.LimitCPU(cfg.Limits.CPUs)
	}
	if limitErr != nil {
		return nil, errors.Join(limitErr, instance.Close())
	}
	guest := &Guest{Instance: instance, Launch: launch, Supervisor: process, runtime: e.runtime, group: group, watch: watch}
	if err := watch.start(guest); err != nil {
		return nil, err
	}
	guest.tracing = tracer.Begin(guest)
	return guest, nil
}

// bootCPUs keeps a small limit from slowing the boot, in which only our own code runs.
func bootCPUs(limit float64) float64 { return math.Ceil(limit) }

func describe(host *Host, cfg provider.Config, info provider.Info) provider.Info {
	if name, _, _ := strings.Cut(info.User, ":"); !host.caps.Has(provider.Users) && info.User != "" {
		if name != "root" && name != "0" {
			info.Caveats = append(info.Caveats, fmt.Sprintf("Commands run as root, not as the image's user %.64q, because this engine has no other user here.", info.User))
		}
		info.User = ""
	}
	if hasWritableBind(cfg) {
		info.Caveats = append(info.Caveats, "No file can be made setuid or setgid, and no filesystem mounted, because a bind is writable.")
	}
	return info
}

func (e *engine) plan(ctx context.Context, host *Host, cfg provider.Config, img *image.Image, user string) (*Launch, error) {
	plan := &supervisor.Plan{
		Agent: host.agent, Work: cfg.Dirs.Work, Will: supervisor.Will{Mark: cfg.KeepMark},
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
	launch := &Launch{Host: *host, Config: cfg, Spec: spec, Plan: plan, Verb: []string{"run"}, Resumed: resumed.Runtime, image: img}
	if err := e.runtime.Adapt(launch); err != nil {
		return nil, err
	}
	if err := launch.planLimits(); err != nil {
		return nil, err
	}
	if cfg.Resume != nil {
		have, err := launch.have(ctx)
		if err := cmp.Or(err, needs.Check(cfg.Resume.Needs, have)); err != nil {
			return nil, err
		}
		if plan.GuestAgent, err = agentFor(resumed.Agent, host.agent, cfg); err != nil {
			return nil, err
		}
	}
	if plan.Command == nil {
		plan.Command = launch.Command(append(launch.Verb, "--detach", "--bundle", supervisor.Bundle, "--pid-file", supervisor.PIDFile)...)
	}
	launch.mounts = slices.Clone(plan.Mounts)
	plan.Config, err = json.Marshal(spec)
	return launch, err
}

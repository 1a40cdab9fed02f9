//go:build linux

package container

import (
	"cmp"
	"context"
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
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/provider"
)

// bootTimeout ends a boot that an image has stalled, as with a FIFO for /etc/passwd.
const bootTimeout = time.Minute

// Start implements [provider.Provider].
func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	host, err := e.probedHost(cfg.Dirs)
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
	sandbox, err := e.boot(ctx, host, cfg, img)
	if err != nil {
		return nil, err
	}
	return sandbox, nil
}

// boot plans a sandbox, starts its supervisor, and waits until its agent answers and its limits hold.
func (e *engine) boot(ctx context.Context, host *Host, cfg provider.Config, img *image.Image) (*Sandbox, error) {
	timeout := bootTimeout
	if cfg.Resume != nil {
		timeout *= 10
	}
	ctx, cancel := context.WithTimeoutCause(ctx, timeout, fmt.Errorf("the guest did not start within %v", timeout))
	defer cancel()
	info, env := img.Settle(cfg)
	info = adjustInfo(host, info)
	launch, err := e.newLaunch(ctx, host, cfg, img, info.User)
	if err != nil {
		return nil, err
	}
	if launch.Plan.OwnerMarks {
		info.Caveats = slices.DeleteFunc(info.Caveats, image.IsAboutOwners)
	}
	info.Caveats = append(info.Caveats, launch.Caveats...)
	info.VolatileRoot = launch.Plan.RuntimeKeepsRoot || launch.Plan.VolatileRoot
	tracer, err := e.tracer(launch)
	if err != nil {
		return nil, err
	}
	loader, err := launch.startLoader()
	if err != nil {
		tracer.End()
		return nil, err
	}
	process, group, err := launch.startSupervisor(ctx)
	if err != nil {
		tracer.End()
		return nil, cmp.Or(loader.stop(), err)
	}
	loader.endOnFailure(process.Stream)

	watch := newMemoryWatch(launch, group, process)
	opts := agent.Options{
		Info: info, Env: env, Limits: cfg.Limits, LimitsView: launch.LimitsView, OOMKills: watch.kills,
		Restored: cfg.Resume != nil, FindHoles: !launch.SharesKernel, Sockets: launch.socketRules(),
		SignalResizes: launch.SignalResizes,
	}
	if launch.AnnounceEdits && cfg.Resume == nil {
		for _, bind := range cfg.Binds {
			opts.WatchedBinds = append(opts.WatchedBinds, bind.Guest)
		}
	}
	if launch.Plan.MarkTmp && cfg.Resume == nil {
		opts.Remove = []string{supervisor.TmpMarker}
	}
	s := &Sandbox{
		Launch: launch, Supervisor: process, runtime: e.runtime, group: group, watch: watch, loader: loader, tracer: tracer,
	}
	opts.Stop = s.stop
	if s.Instance, err = launch.connect(ctx, process, group, opts); err != nil {
		return nil, err
	}
	if err := watch.start(s); err != nil {
		return nil, err
	}
	if err := s.finishBoot(ctx); err != nil {
		closeErr := s.Close()
		return nil, errors.Join(err, closeErr)
	}
	s.tracing = tracer.Begin(s)
	return s, nil
}

// finishBoot does what needs a guest whose agent has answered, and must come before any command.
func (s *Sandbox) finishBoot(ctx context.Context) error {
	l := s.Launch
	s.announceHostEdits()
	switch {
	case l.Restored != nil:
		return l.Restored(ctx, s)
	case l.LimitsView == agent.MountedByEngine && l.Config.Resume == nil:
		return s.Supervisor.CoverLimits(ctx)
	}
	return nil
}

// startSupervisor starts the supervisor, and makes the sandbox's cgroup and disk image while its program loads.
func (l *Launch) startSupervisor(ctx context.Context) (*supervisor.Process, *cgroup.Group, error) {
	var group *cgroup.Group
	process, err := supervisor.LaunchDuring(l.Plan, func(awaitPID func() (int, error)) (err error) {
		if group, err = l.createCgroup(ctx, awaitPID); err != nil {
			return err
		}
		if l.Plan.Disk == "" {
			return nil
		}
		return disk.Create(ctx, l.Plan.Disk, l.Config.Limits.Disk, l.Config.Dirs.Cache)
	})
	return process, group, err
}

// connect waits for the agent to answer. Meanwhile it sets the CPU limit and records where the changes are, because
// both of those wait for the kernel. Both have finished when it returns, so before any command runs.
func (l *Launch) connect(
	ctx context.Context, process *supervisor.Process, group *cgroup.Group, opts agent.Options,
) (*agent.Instance, error) {
	cpus := l.Config.Limits.CPUs
	limited := make(chan error, 1)
	go func() { limited <- group.LimitCPU(bootCPUs(cpus)) }()
	recorded := make(chan error, 1)
	go func() { recorded <- l.recordChanges() }()
	instance, err := agent.Connect(ctx, process.Stream, opts)
	limitErr := <-limited
	recordErr := <-recorded
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	if limitErr == nil && recordErr == nil && cpus != bootCPUs(cpus) {
		limitErr = group.LimitCPU(cpus)
	}
	if limitErr != nil || recordErr != nil {
		closeErr := instance.Close()
		return nil, errors.Join(limitErr, recordErr, closeErr)
	}
	return instance, nil
}

// bootCPUs returns the CPU limit to use during the boot. It rounds up, so that a small limit does not slow the boot,
// in which no code of the workload runs.
func bootCPUs(limit float64) float64 { return math.Ceil(limit) }

// adjustInfo drops an image's user that this host cannot provide, and says so in a caveat.
func adjustInfo(host *Host, info provider.Info) provider.Info {
	if !host.caps.Has(provider.Users) && info.User != "" {
		if name, _, _ := strings.Cut(info.User, ":"); name != "root" && name != "0" {
			info.Caveats = append(info.Caveats, fmt.Sprintf("Commands run as root, not as the image's user %.64q, "+
				"because this engine has no other user here.", info.User))
		}
		info.User = ""
	}
	return info
}

//go:build linux

package container

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"syscall"

	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/systemd"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// trialResults come from the slow part of a probe, which starts trial sandboxes. They are cached until the next boot.
type trialResults struct {
	Traits Traits
	// NoDisk and NoMemory, if set, say why a sandbox cannot have a disk limit, or a memory snapshot.
	NoDisk, NoMemory *provider.Obstacle
	// NoGofer, if set, says why memory cannot pass through package imagegofer.
	NoGofer *provider.Obstacle
}

// cachedTrials returns the results of an earlier probe's trials, or else runs the trials and caches their results.
func (e *engine) cachedTrials(ctx context.Context, host *Host, dirs provider.Dirs) (trialResults, error) {
	slot := cache.ProbeSlotFor[trialResults](dirs.Cache, e.Name(), e.opts, host.Binary, host.Helper, host.agent)
	if found, known := slot.Load(); known {
		return found, nil
	}
	found, err := e.runBootTrials(ctx, *host, dirs)
	if err != nil {
		return found, err
	}
	if most, _ := e.runtime.MaxPersistence(*host); most == provider.Memory && host.Helper != "" {
		if err := e.tryResume(ctx, host, dirs); err != nil {
			reason := "a trial of " + host.Helper + " failed: " + err.Error()
			found.NoMemory = &provider.Obstacle{Reason: reason, Remedy: e.runtime.InstallHelper}
		}
		if err := ctx.Err(); err != nil {
			return found, err
		}
	}
	found.NoGofer = e.goferObstacle(ctx, *host, found.Traits, dirs)
	if err := ctx.Err(); err != nil {
		return found, err
	}
	if found.NoDisk != nil {
		return found, nil //nolint:nilerr // NoDisk is a result; it is not cached, so that the next probe notices a remedy
	}
	return found, slot.Store(found)
}

// runBootTrials inspects the runtime and boots an empty sandbox, since nothing less shows that a sandbox can boot. It
// tries with a disk limit first, and without one if that fails.
func (e *engine) runBootTrials(ctx context.Context, host Host, dirs provider.Dirs) (found trialResults, err error) {
	if found.Traits, err = e.runtime.Inspect(ctx, host.Binary); err != nil {
		return found, &provider.Obstacle{Reason: printable.Line(err.Error()), Remedy: e.runtime.Install}
	}
	host.Traits = found.Traits
	if _, lacking := e.runtime.MissingFeatures(host)[provider.DiskLimit]; !lacking {
		if err = e.tryBoot(ctx, &host, dirs, provider.Limits{Disk: 16 << 20}); err == nil {
			return found, nil
		}
		obstacle, ok := errors.AsType[*provider.Obstacle](err)
		if !ok {
			obstacle = &provider.Obstacle{Reason: err.Error(), Remedy: "give the process access to loop devices"}
		}
		found.NoDisk = obstacle
	}
	if err := e.tryBoot(ctx, &host, dirs, provider.Limits{}); err != nil {
		return found, explainFailedTrial(host, dirs, err)
	}
	return found, nil
}

// explainFailedTrial returns the obstacle of a host on which an empty sandbox does not boot.
func explainFailedTrial(host Host, dirs provider.Dirs, err error) *provider.Obstacle {
	reason := "a trial sandbox failed: " + err.Error()
	if !host.Privileged && isDeniedByAppArmor(err) {
		return &provider.Obstacle{
			Reason: "AppArmor restricts user namespaces here, and " + reason,
			Remedy: appArmorRemedy(host.agent, dirs.Cache),
		}
	}
	remedy := "use Linux 5.19 or later, with user namespaces and a state directory on a local filesystem"
	if !host.Privileged {
		remedy += "; allow unprivileged user namespaces, or run as root"
	}
	remedy += "; in a container, turn off its seccomp and AppArmor profiles and its masked paths, " +
		"and run as an ordinary user or privileged"
	return &provider.Obstacle{Reason: reason, Remedy: remedy}
}

// tryBoot boots an empty sandbox with the given limits, and closes it.
func (e *engine) tryBoot(ctx context.Context, host *Host, dirs provider.Dirs, limits provider.Limits) error {
	trial, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs, Limits: limits})
	if err != nil {
		return err
	}
	return trial.Close()
}

// bootEmpty boots a sandbox whose image is an empty directory, in a new directory under cfg.Dirs.Work.
func (e *engine) bootEmpty(ctx context.Context, host *Host, cfg provider.Config) (*Sandbox, error) {
	empty, err := os.MkdirTemp(cfg.Dirs.Work, "image-")
	if err != nil {
		return nil, err
	}
	if cfg.Dirs.Work, err = os.MkdirTemp(cfg.Dirs.Work, "trial-"); err != nil {
		return nil, err
	}
	cfg.ID = rand.Text()
	bare := *host
	bare.cgroups = systemd.Cgroups{} // a trial gets no cgroup, since nothing would reclaim it
	return e.boot(ctx, &bare, cfg, &image.Image{Layers: []string{empty}})
}

// tryResume checkpoints an empty sandbox and resumes it. That is needed since a release of the helper may not support
// this kernel.
func (e *engine) tryResume(ctx context.Context, host *Host, dirs provider.Dirs) error {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	memory, err := os.MkdirTemp(dirs.Work, "memory-")
	if err != nil {
		return err
	}
	source, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs})
	if err != nil {
		return err
	}
	defer source.Close()
	stop := context.AfterFunc(ctx, func() { source.Close() })
	defer stop()
	return source.Checkpoint(ctx, memory, func(c provider.Checkpoint) error {
		makeReadable := func(path string, _ *syscall.Stat_t) error { return os.Chmod(path, 0o755) }
		if err := hostfs.Walk(ctx, memory, makeReadable); err != nil {
			return err
		}
		resume := &provider.Resume{Needs: c.Needs, State: c.State, Dir: memory}
		clone, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs, Resume: resume})
		if err != nil {
			return err
		}
		return clone.Close()
	})
}

// goferObstacle returns why the runtime cannot use package imagegofer, or nil. Only a trial can tell, since the protocol
// is internal to gVisor, and any release may change it.
func (e *engine) goferObstacle(ctx context.Context, host Host, traits Traits, dirs provider.Dirs) *provider.Obstacle {
	const effect = ", so a resume decrypts all the memory first"
	host.Traits, host.HasGofer = traits, true
	switch {
	case e.runtime.CanUseGofer == nil:
		return &provider.Obstacle{Reason: e.Name() + " restores from files" + effect}
	case !e.runtime.CanUseGofer(host):
		return &provider.Obstacle{Reason: "this release has no checkpoint gofer" + effect, Remedy: e.runtime.Install}
	}
	if err := e.tryLazyResume(ctx, &host, dirs); err != nil {
		return &provider.Obstacle{Reason: "a trial of the checkpoint gofer failed" + effect + ": " + err.Error()}
	}
	return nil
}

// tryLazyResume is tryResume through the gofer.
func (e *engine) tryLazyResume(ctx context.Context, host *Host, dirs provider.Dirs) error {
	ctx, cancel := context.WithTimeout(ctx, bootTimeout)
	defer cancel()
	source, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs})
	if err != nil {
		return err
	}
	defer source.Close()
	defer context.AfterFunc(ctx, func() { source.Close() })()
	image := &trialImage{files: map[string]*trialFile{}}
	c, err := source.StreamCheckpoint(ctx, image.create)
	if err != nil {
		return err
	}
	resume := &provider.Resume{Needs: c.Needs, State: c.State, Image: image}
	clone, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs, Resume: resume})
	if err != nil {
		return err
	}
	loadErr := clone.AwaitMemory(ctx)
	return errors.Join(loadErr, clone.Close())
}

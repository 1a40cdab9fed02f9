//go:build linux

package container

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"syscall"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/cgroup"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/engine/verdict"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

var features = []provider.Feature{
	provider.OCIImages, provider.DirImages, provider.HostImage,
	provider.Subprocesses, provider.Signals, provider.Terminals, provider.Users, provider.Ports, provider.Binds, provider.Egress,
	provider.NewPrivileges, provider.ProtectedInit, provider.CopyOnWrite,
	provider.MemoryLimit, provider.CPULimit, provider.ProcessLimit, provider.DiskLimit, provider.Resize, provider.Growth,
	provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata,
}

// findings are the slow part of a probe. They hold until the next boot.
type findings struct {
	Traits           Traits
	NoDisk, NoMemory *provider.Obstacle
}

func (e *engine) Probe(ctx context.Context, dirs provider.Dirs) (provider.Capabilities, error) {
	host, err := e.probe(ctx, dirs)
	if err != nil {
		return provider.Capabilities{}, err
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	e.hosts[dirs.Cache] = host
	return host.caps, nil
}

func (e *engine) probed(dirs provider.Dirs) (*Host, error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if host, ok := e.hosts[dirs.Cache]; ok {
		return host, nil
	}
	return nil, errors.New("the provider has not been probed")
}

func (e *engine) probe(ctx context.Context, dirs provider.Dirs) (*Host, error) {
	program := cmp.Or(e.opts.Binary, e.runtime.Program)
	binary, err := exec.LookPath(program)
	if err == nil {
		binary, err = hostfs.Resolve(binary)
	}
	if err != nil {
		return nil, &provider.Obstacle{Reason: program + " is not installed", Remedy: e.runtime.Install}
	}
	host := &Host{Binary: binary, Privileged: hostfs.Privileged(), cgroups: cgroup.Find(e.opts.CgroupParent)}
	if e.runtime.FindHelper != nil {
		host.Helper = e.runtime.FindHelper()
	}
	if host.agent, err = agent.Locate(ctx, e.opts.Agent, dirs.Cache); err != nil {
		return nil, err
	}
	if host.Helper != "" { // CRIU cannot restore a guest whose agent's file was replaced while it ran
		if host.agent, err = agent.Pin(host.agent, dirs.Cache); err != nil {
			return nil, err
		}
	}
	if err := supervisor.CheckVisible(binary, host.agent, dirs.Work, dirs.Cache); err != nil {
		return nil, err
	}
	found, err := e.recallOrFind(ctx, host, dirs)
	if err != nil {
		return nil, err
	}
	host.Traits = found.Traits

	missing := map[provider.Feature]provider.Obstacle{
		provider.WasmImages: {Reason: "it runs only Linux programs"},
	}
	// The supervisor's limiter stands in for the other controllers.
	if err := host.cgroups.Missing[cgroup.CPU]; err != nil {
		missing[provider.CPULimit] = provider.Obstacle{Reason: err.Error(), Remedy: cgroup.Remedy}
	}
	if found.NoDisk != nil {
		missing[provider.DiskLimit] = *found.NoDisk
	}
	maps.Copy(missing, e.runtime.Lacks(*host))
	host.caps = provider.Capabilities{Version: host.Version, Missing: missing}
	host.caps.Persistence, host.caps.NoMorePersistence = e.runtime.Keeps(*host)
	if found.NoMemory != nil {
		host.caps.Persistence, host.caps.NoMorePersistence = provider.Filesystem, *found.NoMemory
	}
	for _, feature := range features {
		if _, lacking := missing[feature]; !lacking {
			host.caps.Features = append(host.caps.Features, feature)
		}
	}
	return host, nil
}

func (e *engine) recallOrFind(ctx context.Context, host *Host, dirs provider.Dirs) (findings, error) {
	slot := verdict.For[findings](dirs.Cache, e.Name(), e.opts, host.Binary, host.Helper, host.agent)
	if found, known := slot.Recall(); known {
		return found, nil
	}
	found, err := e.find(ctx, *host, dirs)
	if most, _ := e.runtime.Keeps(*host); err == nil && host.Helper != "" && most == provider.Memory {
		if trialErr := e.tryResume(ctx, host, dirs); trialErr != nil {
			found.NoMemory = &provider.Obstacle{Reason: "a trial of " + host.Helper + " failed: " + trialErr.Error(), Remedy: e.runtime.InstallHelper}
		}
		err = ctx.Err()
	}
	if err != nil || found.NoDisk != nil { // a remedy should be noticed at once
		return found, err
	}
	return found, slot.Keep(found)
}

// find boots an empty sandbox, since nothing less shows that one can boot.
func (e *engine) find(ctx context.Context, host Host, dirs provider.Dirs) (found findings, err error) {
	if found.Traits, err = e.runtime.Inspect(ctx, host.Binary); err != nil {
		return found, &provider.Obstacle{Reason: printable.Line(err.Error()), Remedy: e.runtime.Install}
	}
	host.Traits = found.Traits
	if _, lacking := e.runtime.Lacks(host)[provider.DiskLimit]; !lacking {
		if err = e.tryBoot(ctx, &host, dirs, provider.Limits{Disk: 16 << 20}); err == nil {
			return found, nil
		}
		obstacle, ok := errors.AsType[*provider.Obstacle](err)
		if found.NoDisk = obstacle; !ok {
			found.NoDisk = &provider.Obstacle{Reason: err.Error(), Remedy: "give the process access to loop devices"}
		}
	}
	if err := e.tryBoot(ctx, &host, dirs, provider.Limits{}); err != nil {
		remedy := "it needs Linux 5.19, user namespaces, and a state directory on a local filesystem"
		if !host.Privileged {
			remedy += "; allow unprivileged user namespaces, or run as root"
		}
		remedy += "; in a container, turn off its seccomp profile and masked paths, and run as an ordinary user or privileged"
		return found, &provider.Obstacle{Reason: "a trial sandbox failed: " + err.Error(), Remedy: remedy}
	}
	return found, nil
}

func (e *engine) tryBoot(ctx context.Context, host *Host, dirs provider.Dirs, limits provider.Limits) error {
	guest, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs, Limits: limits})
	if err != nil {
		return err
	}
	return guest.Close()
}

func (e *engine) bootEmpty(ctx context.Context, host *Host, cfg provider.Config) (*Guest, error) {
	empty, err := os.MkdirTemp(cfg.Dirs.Work, "image-")
	if err != nil {
		return nil, err
	}
	if cfg.Dirs.Work, err = os.MkdirTemp(cfg.Dirs.Work, "trial-"); err != nil {
		return nil, err
	}
	cfg.ID = rand.Text()
	bare := *host
	bare.cgroups = cgroup.Parent{} // nothing would reclaim them
	return e.boot(ctx, &bare, cfg, &image.Image{Layers: []string{empty}})
}

// tryResume is needed since a release of the helper may not know this kernel.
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
	defer context.AfterFunc(ctx, func() { source.Close() })()
	return source.Checkpoint(ctx, memory, func(c provider.Checkpoint) error {
		if err := hostfs.Walk(ctx, memory, func(path string, _ *syscall.Stat_t) error { return os.Chmod(path, 0o755) }); err != nil {
			return err
		}
		clone, err := e.bootEmpty(ctx, host, provider.Config{Dirs: dirs, Resume: &provider.Resume{Needs: c.Needs, State: c.State, Dir: memory}})
		if err != nil {
			return err
		}
		return clone.Close()
	})
}

// Output runs a runtime's binary, with no environment, and returns all that it prints.
func Output(ctx context.Context, binary string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, binary, args...)
	cmd.Env = []string{}
	output, err := cmd.CombinedOutput()
	if err != nil {
		return "", fmt.Errorf("%s: %w: %s", cmd, err, output)
	}
	return string(output), nil
}

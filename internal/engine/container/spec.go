//go:build linux

package container

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/containers"
	"github.com/containerd/containerd/v2/pkg/namespaces"
	"github.com/containerd/containerd/v2/pkg/oci"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// newSpec returns an OCI spec that has containerd's defaults, with their masked paths, and a user namespace. The
// guest's first process is the agent.
func newSpec(ctx context.Context, cfg provider.Config, firstID int) (*specs.Spec, error) {
	ids := []specs.LinuxIDMapping{{HostID: uint32(firstID), Size: supervisor.IDs}}
	if firstID == 0 {
		ids[0].Size = 1
	}
	spec, err := oci.GenerateSpec(namespaces.WithNamespace(ctx, "sandbox"), nil, &containers.Container{ID: cfg.ID},
		oci.WithRootFSPath(supervisor.Rootfs),
		oci.WithProcessArgs(stub.Agent, "serve"),
		oci.WithHostname(stub.Hostname),
		oci.WithDroppedCapabilities([]string{"CAP_MKNOD", "CAP_NET_RAW"}),
		oci.WithAddedCapabilities([]string{"CAP_NET_ADMIN", "CAP_SYS_NICE"}), // the agent keeps them from the workload
		oci.WithUserNamespace(ids, ids),
		oci.WithCgroup(""))
	if err != nil {
		return nil, err
	}
	spec.Linux.Resources = nil
	spec.Process.NoNewPrivileges = !cfg.AllowNewPrivileges
	spec.Process.Env = nil

	if spec.Process.Rlimits, err = guestRlimits(); err != nil {
		return nil, err
	}
	spec.Mounts = guestMounts(spec.Mounts, cfg, firstID == 0)
	return spec, nil
}

// guestRlimits returns the guest's limits on open files and core dumps. Neither may be above this process's hard limit.
func guestRlimits() ([]specs.POSIXRlimit, error) {
	var files, core unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &files); err != nil {
		return nil, err
	}
	maxFiles := min(files.Max, stub.MaxOpenFiles)
	limits := []specs.POSIXRlimit{{Type: "RLIMIT_NOFILE", Soft: maxFiles, Hard: maxFiles}}
	if unix.Getrlimit(unix.RLIMIT_CORE, &core) == nil && core.Max != 0 {
		limits = append(limits, specs.POSIXRlimit{Type: "RLIMIT_CORE", Soft: stub.NoCoreDumps, Hard: stub.NoCoreDumps})
	}
	return limits, nil
}

// guestMounts adapts containerd's default mounts, and adds the agent and the binds. oneID says that the guest has a
// single group id, so that no mount may name another.
func guestMounts(defaults []specs.Mount, cfg provider.Config, oneID bool) []specs.Mount {
	// Files in /run belong on the disk, with all the others.
	mounts := slices.DeleteFunc(defaults, func(m specs.Mount) bool { return m.Destination == "/run" })
	for i := range mounts {
		mounts[i].Options = slices.DeleteFunc(mounts[i].Options, func(option string) bool {
			return oneID && strings.HasPrefix(option, "gid=")
		})
		if mounts[i].Destination == stub.SharedMemoryDir {
			size := fmt.Sprint("size=", stub.SharedMemorySize(cfg.Limits.Memory))
			mounts[i].Options = []string{"nosuid", "noexec", "nodev", "mode=1777", size}
		}
	}
	mounts = append(mounts, specs.Mount{
		Type: "bind", Source: supervisor.Agent, Destination: stub.Agent, Options: []string{"bind", "ro"},
	})
	for i, bind := range cfg.Binds {
		access := "ro"
		if bind.Writable {
			access = "rw"
		}
		mounts = append(mounts, specs.Mount{
			Type: "bind", Source: supervisor.BindSource(i), Destination: bind.Guest,
			Options: []string{"rbind", access, "nosuid", "nodev"},
		})
	}
	return mounts
}

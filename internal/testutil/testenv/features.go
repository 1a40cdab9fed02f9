package testenv

import (
	"os"
	"slices"

	"github.com/sandbox/sandbox/provider"
)

var (
	linux = []provider.Feature{
		provider.OCIImages, provider.DirImages, provider.HostImage,
		provider.Subprocesses, provider.Signals, provider.Ports, provider.Binds, provider.CopyOnWrite,
	}
	pod = []provider.Feature{
		provider.OCIImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Ports, provider.Egress, provider.Users,
		provider.MemoryLimit, provider.CPULimit, provider.ExactLayers, provider.ExactMetadata,
	}
	cgroups = []provider.Feature{provider.MemoryLimit, provider.CPULimit, provider.ProcessLimit, provider.Resize}
	// limiter is what a container has without a cgroup.
	limiter = []provider.Feature{provider.MemoryLimit, provider.ProcessLimit, provider.Resize, provider.Growth}
)

func with(features ...provider.Feature) []provider.Feature { return slices.Concat(linux, features) }

// Required is what each engine must declare on the machine that CI uses. There,
// a feature that has gone missing fails the build.
var Required = map[string][]provider.Feature{
	"wasm": {
		provider.WasmImages, provider.Binds, provider.Egress, provider.MemoryLimit, provider.ProcessLimit, provider.DiskLimit, provider.Resize, provider.Growth,
		provider.CopyOnWrite, provider.DurableFiles, provider.ExactLayers,
	},

	"runc": slices.Concat(linux, cgroups, []provider.Feature{
		provider.Terminals, provider.ProtectedInit, provider.Egress, provider.Users, provider.NewPrivileges,
		provider.DiskLimit, provider.Growth, provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata,
	}),
	"runc rootless": slices.Concat(linux, limiter, []provider.Feature{
		provider.Terminals, provider.ProtectedInit, provider.Egress, provider.DurableFiles, provider.ExactMetadata,
	}),

	"firecracker": append([]provider.Feature{
		provider.OCIImages, provider.DirImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Ports,
		provider.ProtectedInit, provider.Egress, provider.Users, provider.NewPrivileges, provider.DiskLimit, provider.CopyOnWrite,
		provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata,
	}, cgroups...),

	"kubernetes":        append([]provider.Feature{provider.ProtectedInit, provider.NewPrivileges}, pod...),
	"kubernetes-gvisor": pod,

	"gvisor": slices.Concat(linux, cgroups, []provider.Feature{
		provider.Terminals, provider.ProtectedInit, provider.Egress, provider.Users, provider.NewPrivileges,
		provider.DiskLimit, provider.Growth, provider.DurableFiles, provider.ExactLayers,
	}),
	"gvisor rootless": slices.Concat(linux, limiter, []provider.Feature{
		provider.Terminals, provider.ProtectedInit, provider.Egress, provider.Users, provider.NewPrivileges,
		provider.DiskLimit, provider.DurableFiles, provider.ExactLayers,
	}),
	"gvisor old": with(provider.MemoryLimit, provider.CPULimit, provider.DiskLimit),
}

// Keeps is the persistence that goes with each row of [Required].
var Keeps = map[string]provider.Persistence{
	"wasm": provider.Filesystem, "runc": provider.Memory, "runc rootless": provider.Filesystem,
	"firecracker": provider.Memory, "gvisor": provider.Memory, "gvisor rootless": provider.Memory,
	"kubernetes": provider.Filesystem, "kubernetes-gvisor": provider.Filesystem,
}

// RowOf picks an engine's row for the user that the test runs as.
func RowOf(engine string) string {
	if _, ok := Required[engine+" rootless"]; ok && os.Geteuid() != 0 {
		return engine + " rootless"
	}
	return engine
}

// Full reports whether the long versions of tests were asked for.
func Full() bool { return os.Getenv("SANDBOX_TEST_FULL") != "" }

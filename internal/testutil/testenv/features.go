package testenv

import (
	"os"
	"slices"

	"github.com/sandbox/sandbox/provider"
)

var (
	// linuxFeatures are the features of every engine that runs Linux containers on this host.
	linuxFeatures = []provider.Feature{
		provider.OCIImages, provider.DirImages, provider.HostImage,
		provider.Subprocesses, provider.Signals, provider.Ports, provider.Binds, provider.CopyOnWrite, provider.Outlive,
	}
	// runcFeatures are how far runc's guest is an ordinary machine.
	runcFeatures = []provider.Feature{
		provider.VisibleLimits, provider.LinuxKernel, provider.BindEvents, provider.BindSockets,
		provider.ExtendedAttributes,
	}
	// gvisorFeatures are those of every release of gVisor that is supported, with root or without.
	gvisorFeatures = slices.Concat(linuxFeatures, limiterFeatures, []provider.Feature{
		provider.Terminals, provider.Egress, provider.Users, provider.NewPrivileges, provider.DiskLimit,
		provider.DurableFiles, provider.ExactLayers, provider.VisibleLimits, provider.BindEvents,
	})
	// podFeatures are the features of a Kubernetes Pod, under any runtime.
	podFeatures = []provider.Feature{
		provider.OCIImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Ports, provider.Egress,
		provider.Users, provider.MemoryLimit, provider.CPULimit, provider.ExactLayers, provider.ExactMetadata,
		provider.Outlive,
	}
	// cgroupFeatures are the limits that a sandbox has with a cgroup.
	cgroupFeatures = []provider.Feature{provider.MemoryLimit, provider.CPULimit, provider.ProcessLimit, provider.Resize}
	// limiterFeatures are the limits that a container has without a cgroup.
	limiterFeatures = []provider.Feature{provider.MemoryLimit, provider.ProcessLimit, provider.Resize, provider.Growth}
)

// RequiredFeatures lists the features that each engine must declare on the machine that CI uses, so that a feature
// that has gone missing fails the build. Each key is called a row: an engine's name, perhaps with a variant.
var RequiredFeatures = map[string][]provider.Feature{
	"wasm": {
		provider.WasmImages, provider.Binds, provider.Egress, provider.MemoryLimit, provider.ProcessLimit,
		provider.DiskLimit, provider.Resize, provider.Growth, provider.CopyOnWrite, provider.DurableFiles,
		provider.ExactLayers,
	},

	"runc": slices.Concat(linuxFeatures, runcFeatures, cgroupFeatures, []provider.Feature{
		provider.Terminals, provider.ProtectedInit, provider.Egress, provider.Users, provider.NewPrivileges,
		provider.DiskLimit, provider.Growth, provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata,
	}),
	"runc rootless": slices.Concat(linuxFeatures, runcFeatures, limiterFeatures, []provider.Feature{
		provider.Terminals, provider.ProtectedInit, provider.Egress, provider.DurableFiles, provider.ExactMetadata,
	}),

	"firecracker": append([]provider.Feature{
		provider.OCIImages, provider.DirImages, provider.Subprocesses, provider.Signals, provider.Terminals, provider.Ports,
		provider.ProtectedInit, provider.Egress, provider.Users, provider.NewPrivileges, provider.DiskLimit,
		provider.CopyOnWrite, provider.DurableFiles, provider.ExactLayers, provider.ExactMetadata,
		provider.VisibleLimits, provider.LinuxKernel, provider.ExtendedAttributes, provider.Outlive, provider.Containers,
	}, cgroupFeatures...),

	"kubernetes": append([]provider.Feature{
		provider.ProtectedInit, provider.NewPrivileges, provider.Resize, provider.Growth, provider.ExtendedAttributes,
	}, podFeatures...),
	"kubernetes-gvisor": podFeatures,

	"gvisor": append([]provider.Feature{
		provider.ProtectedInit, provider.ExtendedAttributes, provider.CPULimit, provider.Containers, provider.LazyMemory,
	}, gvisorFeatures...),
	"gvisor rootless": append([]provider.Feature{
		provider.ProtectedInit, provider.ExtendedAttributes, provider.Containers, provider.LazyMemory,
	}, gvisorFeatures...),
	"gvisor older":          append([]provider.Feature{provider.CPULimit}, gvisorFeatures...),
	"gvisor older rootless": gvisorFeatures,
}

// RequiredPersistence is the persistence that goes with each row of [RequiredFeatures].
var RequiredPersistence = map[string]provider.Persistence{
	"wasm": provider.Filesystem, "runc": provider.Memory, "runc rootless": provider.Filesystem,
	"firecracker": provider.Memory, "gvisor": provider.Memory, "gvisor rootless": provider.Memory,
	"gvisor older": provider.Memory, "gvisor older rootless": provider.Memory,
	"kubernetes": provider.Filesystem, "kubernetes-gvisor": provider.Filesystem,
}

// RowOf returns the key of [RequiredFeatures] for an engine, given the user that the test runs as.
func RowOf(engine string) string {
	if _, ok := RequiredFeatures[engine+" rootless"]; ok && os.Geteuid() != 0 {
		return engine + " rootless"
	}
	return engine
}

// Full reports whether the long versions of tests were asked for.
func Full() bool { return os.Getenv("SANDBOX_TEST_FULL") != "" }

package gvisor

import (
	"slices"

	"github.com/containerd/containerd/v2/pkg/cap"

	"github.com/sandbox/sandbox/internal/engine/container"
	"github.com/sandbox/sandbox/internal/proto/stub"
	"github.com/sandbox/sandbox/provider"
)

// firstWithContainers is the date of the oldest gVisor on which containers have been tested. Bridges need its
// iptables matches and targets.
const firstWithContainers = "20261203"

// noMemoryWithContainers is because the only interfaces in a checkpoint are TUN devices.
var noMemoryWithContainers = provider.Obstacle{
	Reason: "gVisor's memory snapshots lose the bridges and firewall rules of containers",
	Remedy: "keep the filesystem, or use Firecracker",
}

// containersObstacle says why a guest cannot have [provider.Containers] on host, or returns nil.
func containersObstacle(host container.Host) *provider.Obstacle {
	if releaseDate.FindString(host.Version) < firstWithContainers {
		return &provider.Obstacle{Reason: "containers need a gVisor from " + firstWithContainers + " on", Remedy: install}
	}
	return nil
}

// allowContainers gives the guest what a container engine needs. All of it is power over gVisor's kernel, whose own
// rights on the host stay as they are: with --network=none, a raw packet can reach only the agent.
func allowContainers(l *container.Launch) {
	l.Runtime = append(l.Runtime, "--net-raw", "--allow-packet-socket-write")
	process := l.Spec.Process
	process.Args = []string{stub.Agent, stub.ServeContainers}
	// The agent chooses which of these the workload keeps.
	all := cap.Known()
	process.Capabilities.Bounding = slices.Clone(all)
	process.Capabilities.Permitted = slices.Clone(all)
	process.Capabilities.Effective = slices.Clone(all)
	// An engine writes to /proc/sys.
	l.Spec.Linux.ReadonlyPaths = nil
}

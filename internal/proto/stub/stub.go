// Package stub describes what every Linux guest has, whatever its image: a few files, addresses and limits. The stub
// is the small layer with those files that lies over the image, so that each of them exists, is not a link, and never
// counts as a change.
package stub

import (
	"fmt"
	"math"
	"net/netip"
	"os"
)

const (
	// Hostname is the name of every guest.
	Hostname = "sandbox"
	// NameServer is the address of every guest's name server, which answers once there is an egress policy.
	NameServer = "198.18.0.1"
)

// GuestNetwork has the guest's own address and [NameServer]. The range is reserved for benchmarks, so no real host is
// in it.
var GuestNetwork = netip.MustParsePrefix("198.18.0.0/15")

// FakeAddresses is the range of addresses that the name server assigns to names. No packet to one leaves the guest. The
// range is an ordinary public one, since tools that guard against request forgery refuse all the reserved ones.
var FakeAddresses = netip.MustParsePrefix("11.200.0.0/16")

// Sysctls returns the settings that Docker gives a container's network, for a guest that has the given number of
// groups: any user may listen on a low port, and send pings.
func Sysctls(groups int) map[string]string {
	return map[string]string{
		"net.ipv4.ip_unprivileged_port_start": "0",
		PingGroups:                            fmt.Sprint("0 ", groups-1),
	}
}

// PingGroups is the one of [Sysctls] that holds group ids.
const PingGroups = "net.ipv4.ping_group_range"

// AllGroups is the argument of [Sysctls] for a guest that has no user namespace.
const AllGroups = math.MaxInt32

// WorkloadOOMScore makes the kernel's out-of-memory killer prefer any process of the workload to the agent.
const WorkloadOOMScore = "1000"

// MaxOpenFiles is RLIMIT_NOFILE for each process in a guest.
const MaxOpenFiles = 65536

// NoCoreDumps is RLIMIT_CORE for each process in a guest. Unlike 0, the value 1 also stops a dump that the host's
// kernel would pipe to a program.
const NoCoreDumps = 1

// Files maps the path of each file in the stub to the file's contents.
var Files = map[string]string{
	"/etc/hostname":    Hostname + "\n",
	"/etc/resolv.conf": "nameserver " + NameServer + "\n",
	"/etc/hosts":       "127.0.0.1\tlocalhost " + Hostname + "\n::1\tlocalhost ip6-localhost ip6-loopback\n",
}

const (
	// Slots is the directory in which a guest finds the overlays that the host has mounted for it, each under a number.
	Slots = "/dev/.sandbox-slots"
	// FirstSlot is the lowest such number, and is above that of any layer. Each number is used only once, since the
	// guest's kernel remembers what it found under a name.
	FirstSlot = 1 << 16
)

const (
	// Agent is the path of the agent's program in a container, and in a microVM that may run containers.
	Agent = "/dev/.sandbox-agent"
	// TrustDir holds the trust stores that only variables lead to. Like Agent it is on a tmpfs, so it is in no snapshot
	// of files.
	TrustDir = "/dev/.sandbox-trust"
)

// ServeContainers is the agent's argument in a gVisor guest that may run containers. It is a role of its own, and not
// an option, so that an agent which does not know it refuses to start.
const ServeContainers = "serve-containers"

// HiddenDir is a directory of the stub whose contents a guest cannot see, since another mount lies over it.
const HiddenDir = "/proc"

// Write creates the stub at dir. id is the user and the group that own it.
func Write(dir string, id int) error {
	for _, name := range []string{"", "/dev", "/proc", "/sys", "/etc", "/tmp"} {
		if err := os.Mkdir(dir+name, 0o755); err != nil {
			return err
		}
		if err := os.Chown(dir+name, id, id); err != nil {
			return err
		}
	}
	for name, text := range Files {
		if err := os.WriteFile(dir+name, []byte(text), 0o644); err != nil {
			return err
		}
		if err := os.Chown(dir+name, id, id); err != nil {
			return err
		}
	}
	return os.Chmod(dir+"/tmp", 0o777|os.ModeSticky)
}

// Package stub describes what every Linux guest has, whatever its image: a few files, addresses and limits. The stub
// is the small layer with those files that lies over the image, so that each of them exists, is not a link, and never
// counts as a change.
package stub

import (
	"net/netip"
	"os"
)

const (
	// Hostname is the name of every guest.
	Hostname = "sandbox"
	// NameServer is the address of every guest's name server, which answers once there is an egress policy.
	NameServer = "198.18.0.1"
)

// FakeAddresses is the range of addresses that the name server assigns to names. The range is reserved for benchmarks,
// so no real host is in it.
var FakeAddresses = netip.MustParsePrefix("198.18.0.0/15")

// MaxOpenFiles is RLIMIT_NOFILE for each process in a guest.
const MaxOpenFiles = 65536

// NoCoreDumps is RLIMIT_CORE for each process in a guest. Unlike 0, the value 1 also stops a dump that the host's
// kernel would pipe to a program.
const NoCoreDumps = 1

// Files maps the path of each file in the stub to the file's contents.
var Files = map[string]string{
	"/etc/hostname":    Hostname + "\n",
	"/etc/resolv.conf": "nameserver " + NameServer + "\n",
	"/etc/hosts":       "127.0.0.1\tlocalhost " + Hostname + "\n::1\tlocalhost\n",
}

const (
	// Slots is the directory in which a guest finds the overlays that the host has mounted for it, each under a number.
	Slots = "/dev/.sandbox-slots"
	// FirstSlot is the lowest such number, and is above that of any layer. Each number is used only once, since the
	// guest's kernel remembers what it found under a name.
	FirstSlot = 1 << 16
)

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

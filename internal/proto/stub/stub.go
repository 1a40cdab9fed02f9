// Package stub writes the layer that lies over every Linux image, so that what
// a sandbox needs is there, is not a link, and is never counted as a change.
package stub

import (
	"errors"
	"net/netip"
	"os"
)

// Every guest has these. The name server answers once there is an egress policy.
const (
	Hostname   = "sandbox"
	NameServer = "198.18.0.1"
)

// MadeUp holds the addresses that names get. It is set aside for benchmarks, so no real host is in it.
var MadeUp = netip.MustParsePrefix("198.18.0.0/15")

// MaxOpenFiles is each process's limit.
const MaxOpenFiles = 65536

// NoCoreDumps is the one limit on their size that also stops a dump into a host's pipe.
const NoCoreDumps = 1

// Files are in every guest, whatever its image has.
var Files = map[string]string{
	"/etc/hostname":    Hostname + "\n",
	"/etc/resolv.conf": "nameserver " + NameServer + "\n",
	"/etc/hosts":       "127.0.0.1\tlocalhost " + Hostname + "\n::1\tlocalhost\n",
}

// Slots is where a guest finds the overlays that the host has mounted for it. Each has a number from FirstSlot
// up, which no layer has, and which is used once only, since the guest's kernel remembers what it found there.
const (
	Slots     = "/dev/.sandbox-slots"
	FirstSlot = 1 << 16
)

// Covered is a directory of the layer that a guest cannot see, since another mount lies over it.
const Covered = "/proc"

// Write creates the layer at dir, owned by id.
func Write(dir string, id int) error {
	var errs []error
	for _, name := range []string{"", "/dev", "/proc", "/sys", "/etc", "/tmp"} {
		errs = append(errs, os.Mkdir(dir+name, 0o755), os.Chown(dir+name, id, id))
	}
	for name, text := range Files {
		errs = append(errs, os.WriteFile(dir+name, []byte(text), 0o644), os.Chown(dir+name, id, id))
	}
	return errors.Join(append(errs, os.Chmod(dir+"/tmp", 0o777|os.ModeSticky))...)
}

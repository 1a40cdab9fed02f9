package stub

import (
	"errors"
	"fmt"
	"net"
	"net/netip"

	"golang.org/x/sys/unix"
)

// These act in the calling thread's network namespace.

const alias = "lo:gateway"

func configure(name string, call uint, fill func(*unix.Ifreq) error) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("the kernel lacks IPv4: %w", err)
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(name)
	if err == nil {
		err = fill(request)
	}
	if err != nil {
		return err
	}
	return unix.IoctlIfreq(fd, call, request)
}

func setFlags(name string, flags uint16) error {
	return configure(name, unix.SIOCSIFFLAGS, func(r *unix.Ifreq) error {
		r.SetUint16(flags)
		return nil
	})
}

// RaiseLoopback brings that interface up.
func RaiseLoopback() error { return setFlags("lo", unix.IFF_UP) }

// HoldAddresses makes the gateway's made-up addresses local, so that sockets which
// had them can be restored while there is no gateway.
func HoldAddresses() error {
	guest, mask := netip.MustParseAddr(NameServer).Next(), net.CIDRMask(MadeUp.Bits(), 32)
	return errors.Join(
		configure(alias, unix.SIOCSIFADDR, func(r *unix.Ifreq) error { return r.SetInet4Addr(guest.AsSlice()) }),
		configure(alias, unix.SIOCSIFNETMASK, func(r *unix.Ifreq) error { return r.SetInet4Addr(mask) }))
}

// ReleaseAddresses undoes HoldAddresses, if that was done.
func ReleaseAddresses() { _ = setFlags(alias, 0) }

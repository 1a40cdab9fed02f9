package stub

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// The functions in this file act in the calling thread's network namespace.

// aliases has the label of each extra loopback address that HoldAddresses adds.
var aliases = map[string]netip.Prefix{"lo:gateway": GuestNetwork, "lo:names": FakeAddresses}

// configure makes one ioctl on the interface name, with a request that fill completes.
func configure(name string, call uint, fill func(*unix.Ifreq) error) error {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("the kernel lacks IPv4: %w", err)
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(name)
	if err != nil {
		return err
	}
	if err := fill(request); err != nil {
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

// RaiseLoopback brings the loopback interface up.
func RaiseLoopback() error { return setFlags("lo", unix.IFF_UP) }

// SetSysctls applies [Sysctls]. It skips those that the kernel lacks.
func SetSysctls(sysctls map[string]string) error {
	for name, value := range sysctls {
		err := os.WriteFile("/proc/sys/"+strings.ReplaceAll(name, ".", "/"), []byte(value), 0)
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	return nil
}

// HoldAddresses makes the addresses in [GuestNetwork] and [FakeAddresses] local, so that sockets which were bound or
// connected to them can be restored before the guest has its interface to the gateway again.
func HoldAddresses() error {
	for alias, network := range aliases {
		setAddress := func(call uint, address []byte) error {
			return configure(alias, call, func(r *unix.Ifreq) error { return r.SetInet4Addr(address) })
		}
		second := network.Addr().Next().Next() // in GuestNetwork, that is the guest's own
		if err := setAddress(unix.SIOCSIFADDR, second.AsSlice()); err != nil {
			return err
		}
		if err := setAddress(unix.SIOCSIFNETMASK, net.CIDRMask(network.Bits(), 32)); err != nil {
			return err
		}
	}
	return nil
}

// ReleaseAddresses undoes HoldAddresses, if that was done.
func ReleaseAddresses() {
	for alias := range aliases {
		_ = setFlags(alias, 0)
	}
}

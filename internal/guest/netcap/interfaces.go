//go:build linux

package netcap

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// ShutInterfaces takes down every interface but loopback, and fails if any stays up. It needs CAP_NET_ADMIN.
func ShutInterfaces() error {
	fd, err := openNetlink()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var refusals error
	// Older releases of gVisor cannot take an interface down, but can remove it.
	for _, request := range []uint16{unix.RTM_SETLINK, unix.RTM_DELLINK} {
		up, err := upInterfaces()
		if err != nil {
			return err
		}
		for _, iface := range up {
			err := netlinkRequest(fd, request, 0, unix.IfInfomsg{Index: int32(iface.Index), Change: unix.IFF_UP})
			if err != nil {
				refusals = errors.Join(refusals, fmt.Errorf("%s: %w", iface.Name, err))
			}
		}
	}
	up, err := upInterfaces()
	if err != nil {
		return err
	}
	if len(up) > 0 {
		return errors.Join(fmt.Errorf("the interface %s stays up", up[0].Name), refusals)
	}
	return nil
}

// upInterfaces lists the interfaces that are up, other than loopback.
func upInterfaces() ([]net.Interface, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	return slices.DeleteFunc(all, func(iface net.Interface) bool {
		return iface.Flags&net.FlagUp == 0 || iface.Flags&net.FlagLoopback != 0
	}), nil
}

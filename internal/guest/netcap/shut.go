//go:build linux

package netcap

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"golang.org/x/sys/unix"
)

// ShutInterfaces leaves none up but loopback, or fails. It needs CAP_NET_ADMIN.
func ShutInterfaces() error {
	fd, err := openNetlink()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var refusals error
	// Older releases of gVisor can only remove an interface.
	for _, request := range []uint16{unix.RTM_SETLINK, unix.RTM_DELLINK} {
		open, err := openInterfaces()
		if err != nil {
			return err
		}
		for _, one := range open {
			refusals = errors.Join(refusals, ask(fd, one.Name, request, 0, unix.IfInfomsg{Index: int32(one.Index), Change: unix.IFF_UP}))
		}
	}
	open, err := openInterfaces()
	if len(open) > 0 {
		err = errors.Join(fmt.Errorf("the interface %s stays up", open[0].Name), refusals)
	}
	return err
}

func openInterfaces() ([]net.Interface, error) {
	all, err := net.Interfaces()
	return slices.DeleteFunc(all, func(one net.Interface) bool { return one.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp }), err
}

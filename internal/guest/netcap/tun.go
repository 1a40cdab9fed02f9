//go:build linux

package netcap

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const interfaceName = "gateway"

// OpenTUN makes the interface, with the default route. It needs CAP_NET_ADMIN.
func OpenTUN() (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("the tun driver: %w", err)
	}
	request, err := unix.NewIfreq(interfaceName)
	if err == nil {
		request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
		err = unix.IoctlIfreq(fd, unix.TUNSETIFF, request)
	}
	if err == nil {
		err = configure()
	}
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "tun"), nil
}

// configure uses netlink, since gVisor has few of the older calls.
func configure() error {
	index, err := interfaceIndex()
	if err != nil {
		return err
	}
	fd, err := openNetlink()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	const create = unix.NLM_F_CREATE | unix.NLM_F_EXCL
	return errors.Join(
		ask(fd, "set the link", unix.RTM_SETLINK, 0,
			unix.IfInfomsg{Index: int32(index), Flags: unix.IFF_UP, Change: unix.IFF_UP}, attribute(unix.IFLA_MTU, uint32(mtu))),
		ask(fd, "add the address", unix.RTM_NEWADDR, create,
			unix.IfAddrmsg{Family: unix.AF_INET, Prefixlen: uint8(madeUp.Bits()), Index: index}, attribute(unix.IFA_LOCAL, guestAddress.As4())),
		ask(fd, "add the route", unix.RTM_NEWROUTE, create,
			unix.RtMsg{Family: unix.AF_INET, Table: unix.RT_TABLE_MAIN, Protocol: unix.RTPROT_BOOT, Type: unix.RTN_UNICAST},
			attribute(unix.RTA_GATEWAY, nameServer.As4()), attribute(unix.RTA_OIF, index)))
}

func interfaceIndex() (uint32, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(interfaceName)
	if err != nil {
		return 0, err
	}
	err = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request)
	return request.Uint32(), err
}

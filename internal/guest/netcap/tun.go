//go:build linux

package netcap

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/proto/stub"
)

const interfaceName = "gateway"

// OpenDevice creates the capture's interface, routes all traffic to it, and returns its device: a TUN device if there
// is a driver for that, and otherwise the result of openVeth. It needs CAP_NET_ADMIN.
func OpenDevice() (*os.File, error) {
	fd, err := unix.Open("/dev/net/tun", unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		device, vethErr := openVeth()
		if vethErr != nil {
			return nil, fmt.Errorf("the tun driver: %w; the veth driver: %w", err, vethErr)
		}
		return device, nil
	}
	if err := createInterface(fd); err != nil {
		unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), "tun"), nil
}

// createInterface attaches a new interface to the open TUN device, and configures the interface.
func createInterface(device int) error {
	request, err := unix.NewIfreq(interfaceName)
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_TUN | unix.IFF_NO_PI)
	if err := unix.IoctlIfreq(device, unix.TUNSETIFF, request); err != nil {
		return err
	}
	return configureInterface()
}

// configureInterface brings the interface up, with the guest's address and the default route. It uses netlink, since
// gVisor has few of the older ioctls.
func configureInterface() error {
	index, err := interfaceIndex(interfaceName)
	if err != nil {
		return err
	}
	fd, err := openNetlink()
	if err != nil {
		return err
	}
	defer unix.Close(fd)

	up := unix.IfInfomsg{Index: int32(index), Flags: unix.IFF_UP, Change: unix.IFF_UP}
	if err := netlinkRequest(fd, unix.RTM_SETLINK, 0, up, attribute(unix.IFLA_MTU, uint32(mtu))); err != nil {
		return fmt.Errorf("set the link: %w", err)
	}
	const create = unix.NLM_F_CREATE | unix.NLM_F_EXCL
	address := unix.IfAddrmsg{Family: unix.AF_INET, Prefixlen: uint8(stub.GuestNetwork.Bits()), Index: index}
	err = netlinkRequest(fd, unix.RTM_NEWADDR, create, address, attribute(unix.IFA_LOCAL, guestAddress.As4()))
	if err != nil {
		return fmt.Errorf("add the address: %w", err)
	}
	route := unix.RtMsg{
		Family: unix.AF_INET, Table: unix.RT_TABLE_MAIN, Protocol: unix.RTPROT_BOOT, Type: unix.RTN_UNICAST,
	}
	err = netlinkRequest(fd, unix.RTM_NEWROUTE, create, route,
		attribute(unix.RTA_GATEWAY, nameServer.As4()), attribute(unix.RTA_OIF, index))
	if err != nil {
		return fmt.Errorf("add the route: %w", err)
	}
	return nil
}

// interfaceIndex returns the kernel's number for an interface.
func interfaceIndex(name string) (uint32, error) {
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq(name)
	if err != nil {
		return 0, err
	}
	err = unix.IoctlIfreq(fd, unix.SIOCGIFINDEX, request)
	return request.Uint32(), err
}

//go:build linux

package netcap

import (
	"fmt"
	"io/fs"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Firecracker's own kernels up to 6.1 have no tun driver, and a Pod in a user namespace cannot make its device. There
// the guest's interface is one end of a veth pair, and the capture has a packet socket on the other end.

const (
	peerName = "gateway-peer"
	// vethPeer is the kernel's VETH_INFO_PEER.
	vethPeer = 1
	// ipv4InNetworkOrder is ETH_P_IP as a packet socket takes it, on a little-endian machine.
	ipv4InNetworkOrder = 0x0008
	// socketBuffer is how many bytes of the guest's packets may wait for the capture.
	socketBuffer = 8 << 20
)

// guestMAC is the address of the guest's end. With ARP off the guest also sends to that address, so the kernel takes
// no packet that arrives at the other end for its own.
var guestMAC = [6]byte{0x02, 0, 0, 0, 0, 1}

// ethernetHeader starts each packet for the guest.
var ethernetHeader = slices.Concat(guestMAC[:], []byte{0x02, 0, 0, 0, 0, 2}, []byte{0x08, 0x00})

// openVeth creates the pair, and returns the packet socket. It needs CAP_NET_RAW too.
func openVeth() (*os.File, error) {
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	socket := os.NewFile(uintptr(fd), peerName)
	// A small buffer only costs speed. The first way is for root alone, and the second is capped.
	if unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, socketBuffer) != nil {
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer)
	}
	if err := attachToNewPair(fd); err != nil {
		socket.Close()
		return nil, err
	}
	return socket, nil
}

// attachToNewPair creates and configures the pair, and binds a packet socket to the far end.
func attachToNewPair(socket int) error {
	fd, err := openNetlink()
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	peer := nested(vethPeer, unix.IfInfomsg{}, nested(unix.IFLA_IFNAME, []byte(peerName+"\x00")))
	err = netlinkRequest(fd, unix.RTM_NEWLINK, unix.NLM_F_CREATE|unix.NLM_F_EXCL,
		unix.IfInfomsg{Flags: unix.IFF_NOARP, Change: unix.IFF_NOARP},
		nested(unix.IFLA_IFNAME, []byte(interfaceName+"\x00")), nested(unix.IFLA_ADDRESS, guestMAC),
		nested(unix.IFLA_LINKINFO, nested(unix.IFLA_INFO_KIND, []byte("veth")), nested(unix.IFLA_INFO_DATA, peer)))
	if err != nil {
		return fmt.Errorf("create the pair: %w", err)
	}
	index, err := interfaceIndex(peerName)
	if err != nil {
		return err
	}
	up := unix.IfInfomsg{Index: int32(index), Flags: unix.IFF_UP, Change: unix.IFF_UP}
	if err := netlinkRequest(fd, unix.RTM_SETLINK, 0, up, attribute(unix.IFLA_MTU, uint32(mtu))); err != nil {
		return fmt.Errorf("set the peer: %w", err)
	}
	if err := unix.Bind(socket, &unix.SockaddrLinklayer{Protocol: ipv4InNetworkOrder, Ifindex: int(index)}); err != nil {
		return os.NewSyscallError("bind", err)
	}
	return configureInterface()
}

// isVeth reports whether a result of [OpenDevice] is from openVeth, so that its packets have Ethernet's header.
func isVeth(device *os.File) bool {
	info, err := device.Stat()
	return err == nil && info.Mode().Type() == fs.ModeSocket
}

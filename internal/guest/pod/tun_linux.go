package pod

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/netcap"
)

// supplyTUN runs in the link. It waits for the agent's one request, and answers with the TUN device's descriptor or
// with the text of an error. That is all that the agent can ask of the link's capabilities.
func supplyTUN(agent *net.UnixConn) {
	defer agent.Close()
	if _, err := agent.Read(make([]byte, 1)); err != nil {
		return
	}
	// Some runtimes have made the directory and the node already. After any other failure, OpenDevice does without.
	const tunMajor, tunMinor = 10, 200
	_ = os.Mkdir("/dev/net", 0o700)
	_ = unix.Mknod("/dev/net/tun", unix.S_IFCHR|0o600, int(unix.Mkdev(tunMajor, tunMinor)))
	device, err := netcap.OpenDevice()
	if err != nil {
		fmt.Fprint(agent, err)
		return
	}
	if info, err := device.Stat(); err != nil || info.Mode().Type() == fs.ModeSocket {
		if device, err = relayFrames(device); err != nil {
			fmt.Fprint(agent, err)
			return
		}
	}
	defer device.Close()
	_, _, _ = agent.WriteMsgUnix([]byte{0}, unix.UnixRights(int(device.Fd())), nil) // the agent reports a failure
}

// relayFrames returns a socket that stands for a packet socket. An image may have replaced the agent, and whoever holds
// a packet socket can reach parts of the node's kernel that are for CAP_NET_RAW alone.
func relayFrames(packets *os.File) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	ours := os.NewFile(uintptr(pair[0]), "frames")
	pass := func(to, from *os.File) {
		frame := make([]byte, 128<<10)
		for {
			n, err := from.Read(frame)
			if err != nil {
				return
			}
			_, _ = to.Write(frame[:n]) // a frame may be lost, as on any network
		}
	}
	go pass(ours, packets)
	go pass(packets, ours)
	return os.NewFile(uintptr(pair[1]), "frames"), nil
}

// requestTUN runs in the agent, and gets the TUN device from supplyTUN.
func requestTUN(link *net.UnixConn) (*os.File, error) {
	if _, err := link.Write([]byte{0}); err != nil {
		return nil, err
	}
	errorText := make([]byte, 1024)
	rights := make([]byte, unix.CmsgSpace(4))
	n, rightsLen, _, _, err := link.ReadMsgUnix(errorText, rights)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(rights[:rightsLen])
	if err != nil || len(messages) == 0 {
		return nil, errors.New(string(errorText[:n]))
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(fds[0], true)
	return os.NewFile(uintptr(fds[0]), "tun"), err
}

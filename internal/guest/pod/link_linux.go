package pod

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/netcap"
	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/tether"
)

// farewell is how long the link waits for the agent to go, and then for the host to hear of it.
const farewell = 5 * time.Second

// link ends with the agent, and the agent with it.
func link(s podconfig.Settings) error {
	stopped := make(chan os.Signal, 1)
	signal.Notify(stopped, unix.SIGTERM)
	forHost, hostErr := net.ListenUnix("unix", hostSocket)
	forAgent, agentErr := net.ListenUnix("unix", agentSocket)
	if err := errors.Join(hostErr, agentErr); err != nil {
		return err
	}
	_ = forAgent.SetDeadline(time.Now().Add(podconfig.StartTimeout)) // its image may still be coming
	agent, agentErr := forAgent.AcceptUnix()
	requests, err := forAgent.AcceptUnix()
	if err := errors.Join(agentErr, err, forAgent.Close()); err != nil {
		return fmt.Errorf("the agent did not start: %w", err)
	}
	go supplyDevice(requests)

	stream, hungUp := tether.New(), make(chan struct{})
	go func() {
		for {
			conn, err := forHost.Accept()
			if err != nil {
				return // the silence then ends the Pod
			}
			go func() {
				_ = stream.Answer(conn) // the host connects again
				select {
				case hungUp <- struct{}{}:
				default:
				}
			}()
		}
	}()
	gone := make(chan struct{})
	go io.Copy(struct{ io.Writer }{agent}, stream) //nolint:errcheck // the other direction ends too
	go func() {
		defer close(gone)
		_, _ = io.Copy(stream, struct{ io.Reader }{agent}) // however it ends, the agent has gone
	}()

	for stream.Silence() < s.OwnerTimeout {
		select {
		case <-time.After(s.OwnerTimeout - stream.Silence()):
			continue
		case <-stream.Ended():
		case <-stopped:
		case <-gone:
		}
		_ = agent.CloseWrite() // at which it exits
		await(gone)
		stream.End()
		await(hungUp)
		return nil
	}
	return fmt.Errorf("its owner was away for more than %v", s.OwnerTimeout)
}

func await(done <-chan struct{}) {
	select {
	case <-done:
	case <-time.After(farewell):
	}
}

// supplyDevice is all that the agent can ask of the link's capabilities, and it can ask once.
func supplyDevice(agent *net.UnixConn) {
	defer agent.Close()
	if _, err := agent.Read(make([]byte, 1)); err != nil {
		return
	}
	const tunMajor, tunMinor = 10, 200
	_ = os.Mkdir("/dev/net", 0o700) // some runtimes have made both; if not, the open says so
	_ = unix.Mknod("/dev/net/tun", unix.S_IFCHR|0o600, int(unix.Mkdev(tunMajor, tunMinor)))
	device, err := netcap.OpenTUN()
	if err != nil {
		fmt.Fprint(agent, err)
		return
	}
	defer device.Close()
	_, _, _ = agent.WriteMsgUnix([]byte{0}, unix.UnixRights(int(device.Fd())), nil) // the agent reports a failure
}

func requestDevice(link *net.UnixConn) (*os.File, error) {
	if _, err := link.Write([]byte{0}); err != nil {
		return nil, err
	}
	complaint, rights := make([]byte, 1024), make([]byte, unix.CmsgSpace(4))
	n, rightsLen, _, _, err := link.ReadMsgUnix(complaint, rights)
	if err != nil {
		return nil, err
	}
	messages, err := unix.ParseSocketControlMessage(rights[:rightsLen])
	if err != nil || len(messages) == 0 {
		return nil, errors.New(string(complaint[:n]))
	}
	fds, err := unix.ParseUnixRights(&messages[0])
	if err != nil {
		return nil, err
	}
	err = unix.SetNonblock(fds[0], true)
	return os.NewFile(uintptr(fds[0]), "tun"), err
}

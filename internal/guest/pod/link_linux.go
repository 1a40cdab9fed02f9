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

	"github.com/sandbox/sandbox/internal/proto/podconfig"
	"github.com/sandbox/sandbox/internal/proto/tether"
)

// shutdownTimeout is how long the link waits for the agent to exit, and then again for the host to learn of that.
const shutdownTimeout = 5 * time.Second

// link is the role that relays between the agent and the host. It returns when the agent exits, the host ends the
// stream, the Pod is deleted, or the host stays away for s.OwnerTimeout. The agent exits when the link does.
func link(s podconfig.Settings) error {
	terminated := make(chan os.Signal, 1)
	signal.Notify(terminated, unix.SIGTERM)
	hostListener, err := net.ListenUnix("unix", hostSocket)
	if err != nil {
		return err
	}
	agent, tunRequests, err := acceptAgent()
	if err != nil {
		return fmt.Errorf("the agent did not start: %w", err)
	}
	go supplyTUN(tunRequests)

	stream := tether.New()
	hostDisconnected := make(chan struct{})
	go answerHost(hostListener, stream, hostDisconnected)
	agentExited := make(chan struct{})
	go io.Copy(struct{ io.Writer }{agent}, stream) //nolint:errcheck // the other direction ends too
	go func() {
		defer close(agentExited)
		_, _ = io.Copy(stream, struct{ io.Reader }{agent}) // however the copy ends, the agent has gone
	}()

	for stream.Silence() < s.OwnerTimeout {
		select {
		case <-time.After(s.OwnerTimeout - stream.Silence()):
			continue
		case <-stream.Ended():
		case <-terminated:
		case <-agentExited:
		}
		_ = agent.CloseWrite() // the agent exits at the end of its input
		awaitShutdownStep(agentExited)
		stream.End()
		awaitShutdownStep(hostDisconnected)
		return nil
	}
	return fmt.Errorf("the Pod's owner was away for more than %v", s.OwnerTimeout)
}

// acceptAgent waits for the agent's two connections. It then closes agentSocket, which the workload could reach.
func acceptAgent() (stream, tunRequests *net.UnixConn, err error) {
	listener, err := net.ListenUnix("unix", agentSocket)
	if err != nil {
		return nil, nil, err
	}
	defer func() { err = errors.Join(err, listener.Close()) }()
	_ = listener.SetDeadline(time.Now().Add(podconfig.StartTimeout)) // the node may still be pulling the user's image
	if stream, err = listener.AcceptUnix(); err != nil {
		return nil, nil, err
	}
	if tunRequests, err = listener.AcceptUnix(); err != nil {
		return nil, nil, err
	}
	return stream, tunRequests, nil
}

// answerHost carries stream over each connection from the host. When one ends, it tells anyone who is waiting on
// disconnected.
func answerHost(listener net.Listener, stream *tether.Stream, disconnected chan<- struct{}) {
	for {
		conn, err := listener.Accept()
		if err != nil {
			return // the host's silence then ends the Pod
		}
		go func() {
			_ = stream.Answer(conn) // after an error the host connects again
			select {
			case disconnected <- struct{}{}:
			default:
			}
		}()
	}
}

// awaitShutdownStep waits at most shutdownTimeout for done.
func awaitShutdownStep(done <-chan struct{}) {
	select {
	case <-done:
	case <-time.After(shutdownTimeout):
	}
}

package handover

import (
	"context"
	"fmt"
	"io"
	"net"

	"github.com/sandbox/sandbox/internal/proto/bootconfig"
)

// Dial connects to the agent through a monitor's vsock socket. It fails if the guest is not listening yet.
func Dial(ctx context.Context, socket string) (net.Conn, error) {
	conn, err := new(net.Dialer).DialContext(ctx, "unix", socket)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(ctx, func() { conn.Close() })
	defer stop()
	if err := requestAgentPort(conn); err != nil {
		conn.Close()
		return nil, err
	}
	return conn, nil
}

// requestAgentPort asks the monitor to join conn to the agent's port. The answer is "OK", a port and a newline, and a
// refusal is the end of the stream. The answer is read byte by byte, since the agent's data follows it.
func requestAgentPort(conn net.Conn) error {
	if _, err := fmt.Fprintf(conn, "CONNECT %d\n", bootconfig.Port); err != nil {
		return err
	}
	var next [1]byte
	for next[0] != '\n' {
		if _, err := io.ReadFull(conn, next[:]); err != nil {
			return err
		}
	}
	return nil
}

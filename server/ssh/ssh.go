// Package ssh serves SSH for a sandbox, so that ssh, scp, rsync and editors work with no server in the image.
//
// It has commands, terminals, SFTP, and the forwarding of the client's ports to the guest's. Each is a call on the
// [sandbox.Guest], so it is decided on and recorded like any other. Nothing is forwarded the other way, neither ports
// nor an agent, since the guest could then reach what its policy does not allow.
package ssh

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/relay"
)

// Options configure [Serve]. HostKey is required.
type Options struct {
	HostKey ssh.Signer
	// User is who commands run as and files belong to. The default is the sandbox's. The client's own is ignored.
	User string

	_ [0]func() // so that it can gain fields of any type
}

// Serve serves one client on conn, until the client hangs up or ctx or the guest ends, and closes conn. It asks for no
// password or key, so conn must come from someone who may use the sandbox.
func Serve(ctx context.Context, guest sandbox.Guest, conn io.ReadWriteCloser, opts Options) error {
	defer conn.Close()
	if opts.HostKey == nil {
		return errors.New("ssh: Options.HostKey is not set")
	}
	var channels sync.WaitGroup
	defer channels.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		defer conn.Close()
		select {
		case <-ctx.Done():
		case <-guest.Done():
		}
	}()

	config := &ssh.ServerConfig{NoClientAuth: true, ServerVersion: "SSH-2.0-sandbox"}
	config.AddHostKey(opts.HostKey)
	_, opened, requests, err := ssh.NewServerConn(streamConn{conn}, config)
	if err != nil {
		return err
	}
	go ssh.DiscardRequests(requests)
	for channel := range opened {
		switch channel.ChannelType() {
		case "session":
			channels.Go(func() { serveSession(ctx, guest, opts.User, channel) })
		case "direct-tcpip":
			channels.Go(func() { forward(ctx, guest, channel) })
		default:
			_ = channel.Reject(ssh.UnknownChannelType, "a sandbox has only sessions and ports") // the client may have gone
		}
	}
	return guest.Err()
}

// loopbackNames are the hosts that a client can forward to.
var loopbackNames = []string{"localhost", "127.0.0.1", "::1", "0.0.0.0"}

// forward joins a channel to a port in the guest.
func forward(ctx context.Context, guest sandbox.Guest, asked ssh.NewChannel) {
	var to struct {
		Host       string
		Port       uint32
		OriginHost string
		OriginPort uint32
	}
	if ssh.Unmarshal(asked.ExtraData(), &to) != nil || !slices.Contains(loopbackNames, to.Host) {
		_ = asked.Reject(ssh.Prohibited, "only the sandbox's own ports can be reached; use localhost")
		return
	}
	conn, err := guest.Dial(ctx, int(to.Port))
	if err != nil {
		_ = asked.Reject(ssh.ConnectionFailed, err.Error())
		return
	}
	defer conn.Close()
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	go ssh.DiscardRequests(requests)
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	relay.Join(channel, conn)
}

// A streamConn is a stream as the [net.Conn] that package ssh asks for, and of which that uses no more.
type streamConn struct{ io.ReadWriteCloser }

func (streamConn) LocalAddr() net.Addr              { return &net.UnixAddr{Net: "pipe"} }
func (streamConn) RemoteAddr() net.Addr             { return &net.UnixAddr{Net: "pipe"} }
func (streamConn) SetDeadline(time.Time) error      { return errors.ErrUnsupported }
func (streamConn) SetReadDeadline(time.Time) error  { return errors.ErrUnsupported }
func (streamConn) SetWriteDeadline(time.Time) error { return errors.ErrUnsupported }

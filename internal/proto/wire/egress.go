package wire

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

const (
	// maxUnnamed bounds the streams that the guest has opened and has yet to name a destination on.
	maxUnnamed = 256
	// namingTimeout is how long the guest may take to name a stream's destination.
	namingTimeout = 30 * time.Second
)

// Trust is what a guest needs in order to verify servers, in PEM.
type Trust struct {
	// Authority is the certificate of the egress gateway's authority.
	Authority []byte
	// Roots are for an image that has none of its own.
	Roots []byte
}

// A Connector asks the host for a connection.
type Connector func(ctx context.Context, host string, port int) (HalfCloser, error)

// A destination is the first value on a stream that the guest opens.
type destination struct {
	Host string
	Port int
}

// OpenEgress has the agent start capturing connections.
func (c *Client) OpenEgress(ctx context.Context, trust Trust) error {
	return c.do(ctx, request{Op: opEgress, Trust: &trust})
}

// connectorOn returns a Connector that opens a stream of session for each connection.
func connectorOn(session *mux.Session) Connector {
	return func(ctx context.Context, host string, port int) (HalfCloser, error) {
		stream, err := session.Open()
		if err != nil {
			return nil, err
		}
		c := plainCall(stream)
		if err := c.sendValue(ctx, destination{host, port}); err != nil {
			c.Close()
			return nil, err
		}
		if err := c.recvValue(ctx, &none{}); err != nil {
			c.Close()
			return nil, err
		}
		return &conn{call: c, port: port}, nil
	}
}

// Outbound is the host's side of the streams that a guest opens. Until it has a
// gateway, it closes them.
type Outbound struct {
	Gateway atomic.Pointer[provider.Gateway]
	unnamed atomic.Int32
}

// Handle is a [mux.Handler] that passes one outbound connection to the gateway.
func (o *Outbound) Handle(stream *mux.Stream) {
	gateway := o.Gateway.Load()
	if gateway == nil {
		return
	}
	c := plainCall(stream)
	to, ok := o.readDestination(c)
	if !ok {
		return
	}
	// ctx outlasts an accepted stream by linger, so that what the guest sent before it closed is still passed on.
	ctx, cancel := context.WithCancel(context.WithoutCancel(stream.Context()))
	defer cancel()
	var isAccepted atomic.Bool
	stop := context.AfterFunc(stream.Context(), func() {
		if isAccepted.Load() {
			time.AfterFunc(linger, cancel)
		} else {
			cancel()
		}
	})
	defer stop()
	accept := func() (net.Conn, error) {
		isAccepted.Store(true)
		return gracefulConn{&conn{call: c, port: to.Port}}, c.sendValue(ctx, none{})
	}
	_ = gateway.Serve(ctx, provider.Destination{Host: to.Host, Port: to.Port}, accept) // the gateway reports errors
}

// readDestination reads the first value of a stream. The value must fit in one message, which bounds its cost.
func (o *Outbound) readDestination(c *call) (to destination, ok bool) {
	unnamed := o.unnamed.Add(1)
	defer o.unnamed.Add(-1)
	if unnamed > maxUnnamed {
		return to, false
	}
	ctx, cancel := context.WithTimeout(c.Context(), namingTimeout)
	defer cancel()
	message, err := c.Recv(ctx)
	if err != nil || message.Kind != kindValue {
		return to, false
	}
	err = decoding.Unmarshal(message.Data, &to)
	return to, err == nil
}

// A gracefulConn closes as a socket does: after what was written, not with a reset.
type gracefulConn struct{ *conn }

func (c gracefulConn) Close() error {
	c.call.CloseSend()
	return c.conn.Close()
}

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
	// maxUnnamed bounds the streams that the guest has opened and named no host on.
	maxUnnamed    = 256
	namingTimeout = 30 * time.Second
)

// Trust is what a guest needs in order to verify servers, in PEM.
type Trust struct {
	Authority []byte
	// Roots are for an image that has none of its own.
	Roots []byte
}

// A Connector asks the host for a connection.
type Connector func(ctx context.Context, host string, port int) (HalfCloser, error)

type destination struct {
	Host string
	Port int
}

// OpenEgress has the agent start capturing connections.
func (c *Client) OpenEgress(ctx context.Context, trust Trust) error {
	return c.do(ctx, request{Op: opEgress, Trust: &trust})
}

func connectorOn(session *mux.Session) Connector {
	return func(ctx context.Context, host string, port int) (HalfCloser, error) {
		stream, err := session.Open()
		if err != nil {
			return nil, err
		}
		c := plainCall(stream)
		if err = c.sendValue(ctx, destination{host, port}); err == nil {
			err = c.recvValue(ctx, &none{})
		}
		if err != nil {
			c.Close()
			return nil, err
		}
		return &conn{call: c, port: port}, nil
	}
}

func plainCall(stream *mux.Stream) *call {
	return &call{Stream: stream, explain: func(err error) error { return err }}
}

// Outbound is the host's side of the streams that a guest opens. Until it has a
// gateway, it closes them.
type Outbound struct {
	Gateway atomic.Pointer[provider.Gateway]
	unnamed atomic.Int32
}

// Handle is a [mux.Handler].
func (o *Outbound) Handle(stream *mux.Stream) {
	gateway, c := o.Gateway.Load(), plainCall(stream)
	if gateway == nil {
		return
	}
	to, ok := o.readDestination(c)
	if !ok {
		return
	}
	// What the guest sent before it closed is still to be passed on.
	ctx, cancel := context.WithCancel(context.WithoutCancel(stream.Context()))
	defer cancel()
	var accepted atomic.Bool
	defer context.AfterFunc(stream.Context(), func() {
		if accepted.Load() {
			time.AfterFunc(linger, cancel)
		} else {
			cancel()
		}
	})()
	_ = gateway.Serve(ctx, provider.Destination{Host: to.Host, Port: to.Port}, func() (net.Conn, error) { // it reports for itself
		accepted.Store(true)
		return gracefulConn{&conn{call: c, port: to.Port}}, c.sendValue(ctx, none{})
	})
}

func (o *Outbound) readDestination(c *call) (to destination, ok bool) {
	defer o.unnamed.Add(-1)
	if o.unnamed.Add(1) > maxUnnamed {
		return to, false
	}
	ctx, cancel := context.WithTimeout(c.Context(), namingTimeout)
	defer cancel()
	message, err := c.Recv(ctx)
	ok = err == nil && message.Kind == kindValue && decoding.Unmarshal(message.Data, &to) == nil
	return to, ok
}

// A gracefulConn closes as a socket does: after what was written, not with a reset.
type gracefulConn struct{ *conn }

func (c gracefulConn) Close() error {
	c.call.CloseSend()
	return c.conn.Close()
}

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
	// Authority is the certificate of the egress gateway's authority. From version 2 it may be empty, for a host that
	// refuses every connection.
	Authority []byte
	// Roots are for an image that has none of its own.
	Roots []byte
	// Sandbox is the sandbox's id. It needs version 2.
	Sandbox string `cbor:",omitzero"`
}

// A Host is what the agent can ask the host for.
type Host interface {
	// Connect asks for a connection.
	Connect(ctx context.Context, host string, port int) (HalfCloser, error)
	// LookUp asks for a name's records of one type, which is [SRV] or [TXT].
	LookUp(ctx context.Context, recordType, name string) (Records, error)
}

// The types of record that the host looks up.
const (
	SRV = "SRV"
	TXT = "TXT"
)

// Records are the answer to [Host.LookUp].
type Records struct {
	Services []*net.SRV
	Texts    []string
}

// A destination is the first value on a stream that the guest opens.
type destination struct {
	Host string
	Port int
	// RecordType, if set, asks for Host's records in place of a connection.
	RecordType string `cbor:",omitzero"`
}

// OpenEgress has the agent start capturing connections.
func (c *Client) OpenEgress(ctx context.Context, trust Trust) error {
	return c.do(ctx, request{Op: opEgress, Trust: &trust})
}

// A sessionHost is a Host that opens a stream of its session for each request.
type sessionHost struct{ session *mux.Session }

func (h sessionHost) Connect(ctx context.Context, host string, port int) (HalfCloser, error) {
	c, err := h.ask(ctx, destination{Host: host, Port: port}, &none{})
	if err != nil {
		return nil, err
	}
	return &conn{call: c, port: port}, nil
}

func (h sessionHost) LookUp(ctx context.Context, recordType, name string) (records Records, _ error) {
	c, err := h.ask(ctx, destination{Host: name, RecordType: recordType}, &records)
	if err != nil {
		return records, err
	}
	c.Close()
	return records, nil
}

// ask opens a stream and takes the host's first answer. The caller must close the call.
func (h sessionHost) ask(ctx context.Context, to destination, answer any) (*call, error) {
	stream, err := h.session.Open()
	if err != nil {
		return nil, err
	}
	c := plainCall(stream)
	if err := c.sendValue(ctx, to); err != nil {
		c.Close()
		return nil, err
	}
	if err := c.recvValue(ctx, answer); err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

// Outbound is the host's side of the streams that a guest opens. Until it has a
// gateway, it closes them.
type Outbound struct {
	Gateway atomic.Pointer[provider.Gateway]
	unnamed atomic.Int32
}

// Refuse has each connection fail, once report has been told of it.
func (o *Outbound) Refuse(report func(provider.Destination)) {
	refuse := func(_ context.Context, to provider.Destination, _ func() (net.Conn, error)) error {
		report(to)
		return nil
	}
	o.Gateway.Store(&provider.Gateway{Serve: refuse})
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
	if to.RecordType != "" {
		answerLookup(stream.Context(), c, gateway, to)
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

// answerLookup sends the records that a guest asks for. After a failure, which the gateway reports, it sends nothing.
func answerLookup(ctx context.Context, c *call, gateway *provider.Gateway, asked destination) {
	var records Records
	var err error
	switch {
	case asked.RecordType == SRV && gateway.LookupSRV != nil:
		records.Services, err = gateway.LookupSRV(ctx, asked.Host)
	case asked.RecordType == TXT && gateway.LookupTXT != nil:
		records.Texts, err = gateway.LookupTXT(ctx, asked.Host)
	}
	if err == nil && c.sendValue(ctx, records) == nil {
		c.CloseSend()
	}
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

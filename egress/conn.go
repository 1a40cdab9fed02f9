package egress

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"sync"

	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A ConnHandler speaks a protocol of its own with a guest. It is how a broker is written.
type ConnHandler interface {
	// ServeConn serves one connection that the policy allows, until it ends. ctx ends with the connection, and works with
	// [Caller]. An error that no method of c has returned is reported as an event, so it must hold no credential.
	ServeConn(ctx context.Context, c *Conn) error
}

// ConnHandlerFunc makes a function a [ConnHandler].
type ConnHandlerFunc func(ctx context.Context, c *Conn) error

// ServeConn calls f.
func (f ConnHandlerFunc) ServeConn(ctx context.Context, c *Conn) error { return f(ctx, c) }

// A Conn is a guest's connection, with all that a handler needs to take it further under the gateway's rules. Its bytes
// count against [Policy.MaxBytes], and it is closed when the policy no longer allows it. If the handler returns before
// it has read or written, the guest finds the connection refused.
type Conn struct {
	net.Conn
	// Host and Port are what the guest connected to.
	Host string
	Port int

	session *session
}

// A Use is one thing that a guest asks of a handler, such as a login or a command. It is a [Request] in events.
type Use struct {
	// Op and Target become the event's Method and Path. They may be the guest's own text.
	Op, Target string
	// Secrets names the credentials that it takes.
	Secrets []string
}

// CloseWrite shows the guest the end of the data.
func (c *Conn) CloseWrite() error { return relay.CloseWrite(c.Conn) }

// Brokers returns the present policy's brokers for this host and port, in order. Call it for each use, since a later
// policy may give one another source.
func (c *Conn) Brokers() (brokers []Broker) {
	for _, b := range c.session.gateway.current.Load().brokersOf(c.session.to) {
		brokers = append(brokers, b.Broker)
	}
	return brokers
}

// Identity returns what the guest knows the gateway by.
func (c *Conn) Identity() *Identity { return c.session.gateway.opts.Identity }

// RouteAddress returns the Address of the route for this host, or "".
func (c *Conn) RouteAddress() string { return c.session.activePolicy.route(c.session.to).Address }

// Dial connects to the real server, through the route for it or else at a public address. The connection is closed when
// the guest's is.
func (c *Conn) Dial(ctx context.Context) (net.Conn, error) {
	s := c.session
	conn, err := s.gateway.dial(ctx, s.activePolicy.ruleSet, s.to)
	if err != nil {
		return nil, err
	}
	stop := context.AfterFunc(s.lifetime, func() { conn.Close() })
	return countedConn{conn, func() { stop() }}, nil
}

// ClientTLS returns the configuration that verifies the real server.
func (c *Conn) ClientTLS() *tls.Config {
	s := c.session
	return &tls.Config{ServerName: c.Host, RootCAs: cmp.Or(s.activePolicy.route(s.to).RootCAs, s.gateway.opts.RootCAs)}
}

// ServerTLS returns a configuration whose certificate for Host the guest trusts.
func (c *Conn) ServerTLS() *tls.Config {
	return &tls.Config{
		SessionTicketsDisabled: true,
		GetCertificate:         func(*tls.ClientHelloInfo) (*tls.Certificate, error) { return c.Identity().leaf(c.Host) },
	}
}

// Decide has a use decided on and recorded. Call it before a credential is sent, and call done with the outcome.
func (c *Conn) Decide(ctx context.Context, use Use) (done func(error), _ error) {
	g, to, event := c.session.gateway, c.session.to, use.event()
	ended, err := g.decide(ctx, to, event)
	if err != nil {
		return nil, reportedError{g.report(to, event, err)}
	}
	g.emit(to, event)
	var once sync.Once
	return func(outcome error) {
		once.Do(func() {
			if outcome != nil {
				event.Error = printable.Line(outcome.Error())
			}
			ended(g.stamp(to, event))
		})
	}, nil
}

// Report emits the event for a use that has failed, or that an error from [Refuse] denies. It returns the error to show
// the guest.
func (c *Conn) Report(use Use, err error) error {
	if errors.As(err, new(reportedError)) {
		return err
	}
	s := c.session
	return reportedError{s.gateway.report(s.to, use.event(), placeDenial(err, s.to, use.Secrets...))}
}

// A reportedError has had its event.
type reportedError struct{ error }

func (e reportedError) Unwrap() error { return e.error }

const maxUseText = 4 << 10

func (u Use) event() Event {
	line := func(text string) string { return printable.Line(text[:min(len(text), maxUseText)]) }
	return Event{Kind: Request, Method: line(u.Op), Path: line(u.Target), Secrets: u.Secrets}
}

// connHandler returns what serves an endpoint's connections in place of the gateway, or nil.
func (s *ruleSet) connHandler(to endpoint) ConnHandler {
	if name := s.linkedTo(to); name != "" { // first, since its rule allows no real host of that name
		return name
	}
	for _, b := range s.brokersOf(to) {
		if b.Conn != nil {
			return b.Conn
		}
	}
	return s.route(to).Conn
}

// allowsOnlyRequests reports whether each rule that allows an endpoint names methods or paths, to which a handler's
// connection cannot be held.
func (s *ruleSet) allowsOnlyRequests(to endpoint) bool {
	return s.accessTo(to) == allowed && !s.allowsWhole(to)
}

// handOver has a handler serve the session.
func (s *session) handOver(handler ConnHandler, accept func() (*peekConn, error)) error {
	if s.activePolicy.allowsOnlyRequests(s.to) {
		denial := deny(s.to, WrongProtocol)
		denial.Detail = "a broker needs a rule that allows the host with no method or path"
		return s.gateway.report(s.to, Event{}, denial)
	}
	c := &Conn{Conn: lazyConn(sync.OnceValues(accept)), Host: s.to.host, Port: s.to.port, session: s}
	err := handler.ServeConn(context.WithValue(s.lifetime, callerKey{}, s.gateway.opts.Sandbox), c)
	if err == nil || s.lifetime.Err() != nil {
		return nil //nolint:nilerr // run reports why the session has ended
	}
	return c.Report(Use{}, err)
}

package egress

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"sync/atomic"

	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// A Destination is where a guest wants to connect.
type Destination struct {
	Host string
	Port int
	// AddTLS is for a guest that has no TLS of its own. It speaks plain HTTP,
	// and the gateway speaks HTTPS to the host.
	AddTLS bool
}

// A session is one connection from the guest.
type session struct {
	gateway *Gateway
	to      endpoint
	addTLS  bool
	// regime is the one that it began under.
	regime *regime
	// requests are those in progress, and belong to gateway.mu.
	requests map[*http.Request]struct{}

	lifetime       context.Context
	end            context.CancelCauseFunc
	sent, received atomic.Int64
	explaining     atomic.Bool
}

// Serve carries one connection until it ends. It calls accept, at most once,
// when it wants the guest's end. If it returns without doing so, the guest
// should see a refused connection.
//
// On the web's ports a denied connection is accepted too, so that the guest can
// be told why. The error is then a [*Denial] all the same.
func (g *Gateway) Serve(ctx context.Context, target Destination, accept func() (net.Conn, error)) error {
	host, err := normalize(target.Host)
	if err != nil || target.Port < 1 || target.Port > 65535 {
		to := endpoint{printable.Line(target.Host[:min(len(target.Host), maxName)]), target.Port}
		return g.report(to, Event{}, deny(to, NotAName))
	}
	s := &session{gateway: g, to: endpoint{host, target.Port}, addTLS: target.AddTLS, requests: map[*http.Request]struct{}{}}
	s.lifetime, s.end = context.WithCancelCause(ctx)
	defer s.end(nil)
	if err := g.enter(s); err != nil {
		return g.report(s.to, Event{}, err)
	}
	defer g.leave(s)

	var guest net.Conn
	defer func() {
		if guest != nil {
			guest.Close()
		}
	}()
	return s.run(func() (*peekConn, error) {
		if guest, err = accept(); err != nil {
			return nil, err
		}
		context.AfterFunc(s.lifetime, func() { guest.Close() })
		metered := &meteredConn{guest, s}
		return &peekConn{metered, bufio.NewReader(metered)}, nil
	})
}

func (g *Gateway) enter(s *session) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch s.regime = g.current.Load(); {
	case g.closed:
		return errClosed
	case len(g.sessions) >= s.regime.maxConnections:
		return deny(s.to, TooManyConnections)
	}
	g.sessions[s] = struct{}{}
	g.serving.Add(1)
	return nil
}

func (g *Gateway) leave(s *session) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.sessions, s)
	g.serving.Done()
}

// track returns the regime for a request, which a later one may then revoke.
func (s *session) track(req *http.Request) *regime {
	g := s.gateway
	g.mu.Lock()
	defer g.mu.Unlock()
	s.requests[req] = struct{}{}
	context.AfterFunc(req.Context(), func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		delete(s.requests, req)
	})
	return g.current.Load()
}

func (s *session) survives(old, next *ruleSet) bool {
	for req := range s.requests {
		if !next.permits(s.to, req) || !next.keepsSecrets(old, s.to, req) {
			return false
		}
	}
	before, after := old.route(s.to), next.route(s.to)
	return next.judge(s.to) == allowed && (s.regime.inspects(s.to) || !next.inspects(s.to)) &&
		before.Address == after.Address && (before.Handler == nil) == (after.Handler == nil)
}

func (s *session) expectsWeb() bool { return s.to.port == 80 || s.to.port == 443 || s.addTLS }

func (s *session) admit() (done func(Event), _ error) {
	rules := s.regime
	switch verdict := rules.judge(s.to); {
	case rules.maxBytes > 0 && s.gateway.carried.Load() >= rules.maxBytes:
		return nil, deny(s.to, TooManyBytes)
	case verdict == denied:
		return nil, deny(s.to, NotAllowed)
	case verdict == unlisted:
		if err := rules.approvals.ask(s.lifetime, s.to, s.gateway.opts); err != nil {
			return nil, err
		}
	}
	return s.gateway.decide(s.lifetime, s.to, Event{Kind: Connection})
}

func (s *session) run(accept func() (*peekConn, error)) error {
	done, err := s.admit()
	if err != nil {
		_ = s.gateway.report(s.to, Event{}, err)
		if s.expectsWeb() {
			if guest, acceptErr := accept(); acceptErr == nil {
				s.explain(guest, err)
			}
		}
		return err
	}
	err = s.carry(accept)
	if cause := context.Cause(s.lifetime); errors.Is(cause, ErrDenied) {
		err = s.gateway.report(s.to, Event{}, cause)
	}
	ended := Event{Kind: Connection, Sent: s.sent.Load(), Received: s.received.Load()}
	if s.gateway.emit(s.to, ended); err != nil {
		ended.Error = printable.Line(err.Error())
	}
	done(s.gateway.stamp(s.to, ended))
	return err
}

// DialContext connects through the gateway as a guest would, for use in an
// [net/http.Transport]. The client must trust the [Identity]'s certificate.
func (g *Gateway) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	to, err := splitAddress(address)
	if err != nil || network != "tcp" {
		return nil, fmt.Errorf("dial %s %s: only tcp to HOST:PORT is carried", network, address)
	}
	return g.Dial(ctx, Destination{Host: to.host, Port: to.port})
}

// Dial is [Gateway.Serve] for a guest inside this process. The context bounds the dial only.
func (g *Gateway) Dial(ctx context.Context, target Destination) (net.Conn, error) {
	serving, abandon := context.WithCancel(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, abandon)()
	client, server := relay.Pipe()
	outcome := make(chan error, 2)
	go func() {
		defer abandon()
		outcome <- g.Serve(serving, target, func() (net.Conn, error) {
			outcome <- nil
			return server, nil
		})
	}()
	if err := <-outcome; err != nil {
		return nil, err
	}
	return client, nil
}

// A peekConn can be looked at before it is handed on.
type peekConn struct {
	net.Conn
	*bufio.Reader
}

func (c *peekConn) Read(p []byte) (int, error) { return c.Reader.Read(p) }
func (c *peekConn) CloseWrite() error          { return relay.CloseWrite(c.Conn) }

// A meteredConn ends its session when the gateway has carried its limit.
type meteredConn struct {
	net.Conn
	session *session
}

func (c *meteredConn) charge(counter *atomic.Int64, n int) error {
	g := c.session.gateway
	counter.Add(int64(n))
	// A connection that begins past the limit is only being told so.
	if most, total := g.current.Load().maxBytes, g.carried.Add(int64(n)); most > 0 && total > most && !c.session.explaining.Load() {
		c.session.end(deny(c.session.to, TooManyBytes))
		return context.Cause(c.session.lifetime)
	}
	return nil
}

func (c *meteredConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if overLimit := c.charge(&c.session.sent, n); overLimit != nil {
		return 0, overLimit
	}
	return n, err
}

func (c *meteredConn) Write(p []byte) (int, error) {
	if err := c.charge(&c.session.received, len(p)); err != nil {
		return 0, err
	}
	return c.Conn.Write(p)
}

func (c *meteredConn) CloseWrite() error { return relay.CloseWrite(c.Conn) }

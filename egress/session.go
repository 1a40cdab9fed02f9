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
	// activePolicy is the policy under which the session began.
	activePolicy *activePolicy
	// requests holds the requests in progress. It is guarded by gateway.mu.
	requests map[*http.Request]struct{}

	lifetime       context.Context
	end            context.CancelCauseFunc
	sent, received atomic.Int64
	// explaining is set once the session serves only to tell the guest of an error.
	explaining atomic.Bool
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
	s := &session{
		gateway: g, to: endpoint{host, target.Port}, addTLS: target.AddTLS, requests: map[*http.Request]struct{}{},
	}
	s.lifetime, s.end = context.WithCancelCause(ctx)
	defer s.end(nil)
	if err := g.addSession(s); err != nil {
		return g.report(s.to, Event{}, err)
	}
	defer g.removeSession(s)

	var client net.Conn
	defer func() {
		if client != nil {
			client.Close()
		}
	}()
	return s.run(func() (*peekConn, error) {
		if client, err = accept(); err != nil {
			return nil, err
		}
		context.AfterFunc(s.lifetime, func() { client.Close() })
		metered := &meteredConn{client, s}
		return &peekConn{metered, bufio.NewReader(metered)}, nil
	})
}

// addSession registers s under the current policy, unless the gateway is closed or full.
func (g *Gateway) addSession(s *session) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	s.activePolicy = g.current.Load()
	switch {
	case g.closed:
		return errClosed
	case len(g.sessions) >= s.activePolicy.maxConnections:
		return deny(s.to, TooManyConnections)
	}
	g.sessions[s] = struct{}{}
	g.serving.Add(1)
	return nil
}

func (g *Gateway) removeSession(s *session) {
	g.mu.Lock()
	defer g.mu.Unlock()
	delete(g.sessions, s)
	g.serving.Done()
}

// track registers req until it ends, so that SetPolicy can revoke it, and returns the policy that applies to req.
func (s *session) track(req *http.Request) *activePolicy {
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

// survivesLocked reports whether s may stay open when the policy changes from old to next. The caller holds gateway.mu.
func (s *session) survivesLocked(old, next *ruleSet) bool {
	for req := range s.requests {
		gainsBudget := old.maxTokens == 0 && next.maxTokens > 0 && s.gateway.tokens.isModelHost(s.to.host)
		if !next.permits(s.to, req) || !next.keepsSecrets(old, s.to, req) || gainsBudget && isWebSocket(req.Header) {
			return false
		}
	}
	before, after := old.route(s.to), next.route(s.to)
	hadHandler := s.activePolicy.connHandler(s.to) != nil
	hasHandler := next.connHandler(s.to) != nil
	if !next.keepsBrokers(old, s.to) || old.linkedTo(s.to) != next.linkedTo(s.to) || hadHandler != hasHandler {
		return false
	}
	if hadHandler && (next.allowsOnlyRequests(s.to) || (before.Conn == nil) != (after.Conn == nil)) {
		return false
	}
	return next.accessTo(s.to) == allowed && (s.activePolicy.inspects(s.to) || !next.inspects(s.to)) &&
		before.Address == after.Address && (before.Handler == nil) == (after.Handler == nil)
}

// expectsWeb reports whether the guest must speak HTTP or TLS, and so speaks first.
func (s *session) expectsWeb() bool { return s.to.port == 80 || s.to.port == 443 || s.addTLS }

// admit checks the connection against the traffic limit, the rules, Approve and Decide. It returns the done
// function of Decide.
func (s *session) admit() (done func(Event), _ error) {
	rules := s.activePolicy
	decision := rules.accessTo(s.to)
	switch {
	case rules.maxBytes > 0 && s.gateway.trafficBytes.Load() >= rules.maxBytes:
		return nil, deny(s.to, TooManyBytes)
	case decision == denied:
		return nil, deny(s.to, NotAllowed)
	case decision == unlisted:
		if err := rules.approvals.ask(s.lifetime, s.to, s.gateway.opts); err != nil {
			return nil, err
		}
	}
	return s.gateway.decide(s.lifetime, s.to, Event{Kind: Connection})
}

// run admits and carries the connection, and emits its events.
func (s *session) run(accept func() (*peekConn, error)) error {
	done, err := s.admit()
	if err != nil {
		_ = s.gateway.report(s.to, Event{}, err)
		if s.expectsWeb() {
			if client, acceptErr := accept(); acceptErr == nil {
				s.explain(client, err)
			}
		}
		return err
	}
	err = s.carry(accept)
	if cause := context.Cause(s.lifetime); errors.Is(cause, ErrDenied) {
		err = s.gateway.report(s.to, Event{}, cause)
	}
	ended := Event{Kind: Connection, Sent: s.sent.Load(), Received: s.received.Load()}
	s.gateway.emit(s.to, ended)
	if err != nil {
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
	outcome := make(chan error, 2) // nil once the connection is accepted, and then the result of Serve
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

// A peekConn is a connection whose first bytes can be examined without being consumed.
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

// charge counts n bytes, and ends the session if they pass the gateway's limit.
func (c *meteredConn) charge(counter *atomic.Int64, n int) error {
	g := c.session.gateway
	counter.Add(int64(n))
	limit := g.current.Load().maxBytes
	total := g.trafficBytes.Add(int64(n))
	// A session that only explains a denial may pass the limit, or the guest would never learn the reason.
	if limit > 0 && total > limit && !c.session.explaining.Load() {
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

package egress

import (
	"context"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/sys/relay"
)

const (
	maxIdleUpstream = 16
	// spareUpstream leaves room for the idle connections of each transport.
	spareUpstream = 3 * maxIdleUpstream
)

// upstream holds the connections that inspected requests go out on.
type upstream struct {
	rules *ruleSet
	// preferred offers HTTP/2 and HTTP/1 over TLS. http1 is for upgrades, and http2 for HTTP/2 without TLS.
	preferred, http1, http2 *http.Transport
}

type callerKey struct{}

// Caller returns, to the Handler of a [Route], the sandbox that a request's context came from.
func Caller(ctx context.Context) string {
	sandbox, _ := ctx.Value(callerKey{}).(string)
	return sandbox
}

// newUpstream returns transports that dial under rules.
func (g *Gateway) newUpstream(rules *ruleSet) upstream {
	transport := func(allow func(*http.Protocols), alpn ...string) *http.Transport {
		t := &http.Transport{
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
				to, _ := splitAddress(address) // the address is a session's endpoint, so it is valid
				if handler := rules.route(to).Handler; handler != nil {
					return g.withinLimit(rules, to, func() (net.Conn, error) { return g.dialHandler(handler), nil })
				}
				return g.dial(ctx, rules, to)
			},
			DialTLSContext: func(ctx context.Context, _, address string) (net.Conn, error) {
				to, _ := splitAddress(address)
				return g.dialTLS(ctx, rules, to, alpn...)
			},
			Protocols: new(http.Protocols), DisableCompression: true, MaxResponseHeaderBytes: maxHeaderBytes,
			MaxIdleConns: maxIdleUpstream, MaxIdleConnsPerHost: maxIdleUpstream, IdleConnTimeout: time.Minute,
			ExpectContinueTimeout: time.Second,
		}
		allow(t.Protocols)
		return t
	}
	allowBoth := func(p *http.Protocols) {
		p.SetHTTP1(true)
		p.SetHTTP2(true)
	}
	return upstream{
		rules:     rules,
		preferred: transport(allowBoth, "h2", "http/1.1"),
		http1:     transport(func(p *http.Protocols) { p.SetHTTP1(true) }, "http/1.1"),
		http2:     transport(func(p *http.Protocols) { p.SetUnencryptedHTTP2(true) }),
	}
}

// withinLimit calls dial unless too many upstream connections are open. They need a limit of their own, since a
// dial can outlive its request and one HTTP/2 connection from the guest can cause many dials.
func (g *Gateway) withinLimit(rules *ruleSet, to endpoint, dial func() (net.Conn, error)) (net.Conn, error) {
	release := sync.OnceFunc(func() { g.upstreamConns.Add(-1) })
	if g.upstreamConns.Add(1) > int64(rules.maxConnections)+spareUpstream {
		release()
		return nil, deny(to, TooManyConnections)
	}
	conn, err := dial()
	if err != nil {
		release()
		return nil, err
	}
	return countedConn{conn, release}, nil
}

// A countedConn gives up its place in the limit when it is closed.
type countedConn struct {
	net.Conn
	release func()
}

func (c countedConn) CloseWrite() error { return relay.CloseWrite(c.Conn) }

func (c countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}

// dialHandler returns an in-memory connection to a route's handler.
func (g *Gateway) dialHandler(handler http.Handler) net.Conn {
	client, server := relay.Pipe()
	go serveConn(context.WithValue(context.Background(), callerKey{}, g.opts.Sandbox), server, handler)
	return client
}

// send sends req on the transport that suits its protocol.
func (u upstream) send(to endpoint, req *http.Request) (*http.Response, error) {
	if u.rules.route(to).Handler != nil {
		req.URL.Scheme = "http" // the request never leaves this process
	}
	switch {
	case req.Header.Get("Upgrade") != "":
		response, err := u.http1.RoundTrip(req)
		if err != nil {
			return response, err
		}
		// ReverseProxy does not close the body if it rejects the upgrade.
		body := response.Body
		context.AfterFunc(req.Context(), func() { body.Close() })
		return response, nil
	case req.URL.Scheme == "http" && req.ProtoMajor == 2:
		return u.http2.RoundTrip(req)
	}
	return u.preferred.RoundTrip(req)
}

// retire closes idle connections. Busy ones end with their requests, or by their idle timeout.
func (u upstream) retire() {
	for _, t := range []*http.Transport{u.preferred, u.http1, u.http2} {
		t.CloseIdleConnections()
	}
}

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
	// usual prefers HTTP/2 over TLS, http1 is for upgrades, and http2 needs no TLS.
	usual, http1, http2 *http.Transport
}

type callerKey struct{}

// Caller returns, to the Handler of a [Route], the sandbox that a request's context came from.
func Caller(ctx context.Context) string {
	sandbox, _ := ctx.Value(callerKey{}).(string)
	return sandbox
}

func (g *Gateway) newUpstream(rules *ruleSet) upstream {
	transport := func(allow func(*http.Protocols), alpn ...string) *http.Transport {
		t := &http.Transport{
			DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
				to, _ := splitAddress(address) // it is a session's own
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
	return upstream{
		rules: rules,
		usual: transport(func(p *http.Protocols) { p.SetHTTP1(true); p.SetHTTP2(true) }, "h2", "http/1.1"),
		http1: transport(func(p *http.Protocols) { p.SetHTTP1(true) }, "http/1.1"),
		http2: transport(func(p *http.Protocols) { p.SetUnencryptedHTTP2(true) }),
	}
}

// withinLimit counts upstream connections, since a dial can outlive its request
// and one HTTP/2 connection can ask for many.
func (g *Gateway) withinLimit(rules *ruleSet, to endpoint, dial func() (net.Conn, error)) (net.Conn, error) {
	release := sync.OnceFunc(func() { g.upstreams.Add(-1) })
	if g.upstreams.Add(1) > int64(rules.maxConnections)+spareUpstream {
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

type countedConn struct {
	net.Conn
	release func()
}

func (c countedConn) CloseWrite() error { return relay.CloseWrite(c.Conn) }

func (c countedConn) Close() error {
	c.release()
	return c.Conn.Close()
}

func (g *Gateway) dialHandler(handler http.Handler) net.Conn {
	client, server := relay.Pipe()
	go serveConn(context.WithValue(context.Background(), callerKey{}, g.opts.Sandbox), server, handler)
	return client
}

func (u upstream) send(to endpoint, req *http.Request) (*http.Response, error) {
	if u.rules.route(to).Handler != nil {
		req.URL.Scheme = "http" // it never leaves this process
	}
	switch {
	case req.Header.Get("Upgrade") != "":
		response, err := u.http1.RoundTrip(req)
		if err == nil {
			body := response.Body
			context.AfterFunc(req.Context(), func() { body.Close() }) // the proxy does not, if it dislikes the answer
		}
		return response, err
	case req.URL.Scheme == "http" && req.ProtoMajor == 2:
		return u.http2.RoundTrip(req)
	}
	return u.usual.RoundTrip(req)
}

// retire closes idle connections. Busy ones end with their requests, or by their idle timeout.
func (u upstream) retire() {
	for _, t := range []*http.Transport{u.usual, u.http1, u.http2} {
		t.CloseIdleConnections()
	}
}

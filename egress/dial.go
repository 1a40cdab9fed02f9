package egress

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"encoding/base64"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"time"
)

const (
	dialTimeout      = 30 * time.Second
	nextAddressDelay = 250 * time.Millisecond
	maxAddresses     = 8
)

// dial connects to an endpoint that the policy allows, within the limit on upstream connections.
func (g *Gateway) dial(ctx context.Context, rules *ruleSet, to endpoint) (net.Conn, error) {
	return g.withinLimit(rules, to, func() (net.Conn, error) { return g.resolveAndDial(ctx, rules, to) })
}

// resolveAndDial resolves the name once, and connects only to an address that it has checked, so that a second
// DNS answer cannot redirect the connection.
func (g *Gateway) resolveAndDial(ctx context.Context, rules *ruleSet, to endpoint) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if address := rules.route(to).Address; address != "" {
		via, _ := splitAddress(address) // addRoutes has validated the address
		return g.dialChecked(ctx, to, via, via.host, isRoutable, g.dialDirect)
	}
	connect := g.dialDirect
	if g.opts.Proxy != nil {
		connect = g.dialProxy
		if g.opts.ProxyResolves {
			return connect(ctx, to.String())
		}
	}
	own, err := g.hostAddresses()
	if err != nil {
		return nil, fmt.Errorf("list the host's own addresses: %w", err)
	}
	// The final dot stops the resolver from trying the host's search domains.
	return g.dialChecked(ctx, to, to, to.host+".", func(addr netip.Addr) bool { return isPublic(addr, own) }, connect)
}

// A connector opens a TCP connection, directly or through the upstream proxy.
type connector func(ctx context.Context, address string) (net.Conn, error)

// dialChecked resolves query, and connects to the port of to at one of the addresses that ok accepts. Errors
// name asked, the endpoint that the guest knows.
func (g *Gateway) dialChecked(
	ctx context.Context, asked, to endpoint, query string, ok func(netip.Addr) bool, connect connector,
) (net.Conn, error) {
	literal, err := netip.ParseAddr(query)
	addrs := []netip.Addr{literal}
	if err != nil {
		if addrs, err = g.opts.Resolver.LookupNetIP(ctx, "ip", query); err != nil || len(addrs) == 0 {
			return nil, fmt.Errorf("%s does not resolve", asked.host) // the cause would name the host's own servers
		}
	}
	addrs = slices.DeleteFunc(slices.Clone(addrs), func(addr netip.Addr) bool { return !ok(addr) })
	if len(addrs) == 0 {
		return nil, deny(asked, NotPublic)
	}
	var addresses []string
	for _, addr := range interleaveFamilies(addrs)[:min(len(addrs), maxAddresses)] {
		addresses = append(addresses, netip.AddrPortFrom(addr.Unmap(), uint16(to.port)).String())
	}
	return dialFirst(ctx, addresses, connect)
}

// interleaveFamilies reorders addrs in place so that IPv4 and IPv6 take turns.
func interleaveFamilies(addrs []netip.Addr) []netip.Addr {
	turn := map[netip.Addr]int{}
	seen := map[bool]int{}
	for _, addr := range addrs {
		turn[addr] = seen[addr.Unmap().Is4()]
		seen[addr.Unmap().Is4()]++
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return turn[a] - turn[b] })
	return addrs
}

// dialFirst returns the first connection that succeeds. It starts on the next address whenever an attempt
// fails, or after nextAddressDelay.
func dialFirst(ctx context.Context, addresses []string, connect connector) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	connected := make(chan net.Conn)
	failed := make(chan error, len(addresses))
	attempt := func(address string) {
		conn, err := connect(ctx, address)
		if err != nil {
			failed <- err
			return
		}
		select {
		case connected <- conn:
		case <-ctx.Done():
			conn.Close()
			failed <- ctx.Err()
		}
	}
	var firstErr error
	for started, failures := 0, 0; failures < len(addresses); {
		var slow <-chan time.Time
		if started < len(addresses) {
			go attempt(addresses[started])
			started++
			slow = time.After(nextAddressDelay)
		}
		select {
		case conn := <-connected:
			return conn, nil
		case err := <-failed:
			firstErr = cmp.Or(firstErr, err)
			failures++
		case <-slow:
		}
	}
	return nil, firstErr
}

func (g *Gateway) dialDirect(ctx context.Context, address string) (net.Conn, error) {
	return g.opts.Dial(ctx, "tcp", address)
}

// dialProxy opens a tunnel to address through the upstream proxy. Its errors do not name the proxy, since the
// guest reads them.
func (g *Gateway) dialProxy(ctx context.Context, address string) (net.Conn, error) {
	proxy := g.opts.Proxy
	port := map[string]string{"http": "80", "https": "443"}[proxy.Scheme]
	conn, err := g.dialDirect(ctx, net.JoinHostPort(proxy.Hostname(), cmp.Or(proxy.Port(), port)))
	if err != nil {
		return nil, errors.New("the upstream proxy cannot be reached")
	}
	if proxy.Scheme == "https" {
		conn = tls.Client(conn, &tls.Config{ServerName: proxy.Hostname(), RootCAs: g.opts.RootCAs})
	}
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	request := &http.Request{
		Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{},
	}
	if proxy.User != nil {
		password, _ := proxy.User.Password()
		login := base64.StdEncoding.EncodeToString([]byte(proxy.User.Username() + ":" + password))
		request.Header.Set("Proxy-Authorization", "Basic "+login)
	}
	tunnel := &peekConn{conn, bufio.NewReader(conn)}
	if status := sendConnect(tunnel, request); status != http.StatusOK {
		conn.Close()
		return nil, fmt.Errorf("the upstream proxy refused, with status %d", status)
	}
	return tunnel, nil
}

// sendConnect sends a CONNECT request, and returns the status of the response, or 0 if there is none.
func sendConnect(tunnel *peekConn, request *http.Request) int {
	if request.Write(tunnel.Conn) != nil {
		return 0
	}
	response, err := http.ReadResponse(tunnel.Reader, request) //nolint:bodyclose // the body is the tunnel
	if err != nil {
		return 0
	}
	return response.StatusCode
}

// dialTLS is dial followed by a TLS handshake that verifies the host and offers protocols by ALPN.
func (g *Gateway) dialTLS(ctx context.Context, rules *ruleSet, to endpoint, protocols ...string) (net.Conn, error) {
	conn, err := g.dial(ctx, rules, to)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	secure := tls.Client(conn, &tls.Config{
		ServerName: to.host, RootCAs: cmp.Or(rules.route(to).RootCAs, g.opts.RootCAs), NextProtos: protocols,
	})
	if err := secure.HandshakeContext(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	return secure, nil
}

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
	dialTimeout  = 30 * time.Second
	nextAddress  = 250 * time.Millisecond
	maxAddresses = 8
)

func (g *Gateway) dial(ctx context.Context, rules *ruleSet, to endpoint) (net.Conn, error) {
	return g.withinLimit(rules, to, func() (net.Conn, error) { return g.resolveAndDial(ctx, rules, to) })
}

// resolveAndDial resolves once, and connects only to an address that it has checked.
func (g *Gateway) resolveAndDial(ctx context.Context, rules *ruleSet, to endpoint) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if address := rules.route(to).Address; address != "" {
		via, _ := splitAddress(address) // it has been checked
		return g.dialChecked(ctx, to, via, via.host, isRoutable, g.dialDirect)
	}
	connect := g.dialDirect
	if g.opts.Proxy != nil {
		if connect = g.dialProxy; g.opts.ProxyResolves {
			return connect(ctx, to.String())
		}
	}
	own, err := g.ownAddresses()
	if err != nil {
		return nil, fmt.Errorf("list the host's own addresses: %w", err)
	}
	// The dot keeps the host's search domains out of it.
	return g.dialChecked(ctx, to, to, to.host+".", func(addr netip.Addr) bool { return isPublic(addr, own) }, connect)
}

type connector func(ctx context.Context, address string) (net.Conn, error)

func (g *Gateway) dialChecked(ctx context.Context, asked, to endpoint, query string, ok func(netip.Addr) bool, connect connector) (net.Conn, error) {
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
	for _, addr := range alternate(addrs)[:min(len(addrs), maxAddresses)] {
		addresses = append(addresses, netip.AddrPortFrom(addr.Unmap(), uint16(to.port)).String())
	}
	return race(ctx, addresses, connect)
}

// alternate orders addresses so that the two families take turns.
func alternate(addrs []netip.Addr) []netip.Addr {
	turn, seen := map[netip.Addr]int{}, map[bool]int{}
	for _, addr := range addrs {
		turn[addr] = seen[addr.Unmap().Is4()]
		seen[addr.Unmap().Is4()]++
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return turn[a] - turn[b] })
	return addrs
}

// race starts on the next address whenever the last has failed or is slow.
func race(ctx context.Context, addresses []string, connect connector) (net.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	connected, failed := make(chan net.Conn), make(chan error, len(addresses))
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
			started, slow = started+1, time.After(nextAddress)
		}
		select {
		case conn := <-connected:
			return conn, nil
		case err := <-failed:
			firstErr, failures = cmp.Or(firstErr, err), failures+1
		case <-slow:
		}
	}
	return nil, firstErr
}

func (g *Gateway) dialDirect(ctx context.Context, address string) (net.Conn, error) {
	return g.opts.Dial(ctx, "tcp", address)
}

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
	request := &http.Request{Method: http.MethodConnect, URL: &url.URL{Opaque: address}, Host: address, Header: http.Header{}}
	if password, _ := proxy.User.Password(); proxy.User != nil {
		request.Header.Set("Proxy-Authorization", "Basic "+base64.StdEncoding.EncodeToString([]byte(proxy.User.Username()+":"+password)))
	}
	tunnel := &peekConn{conn, bufio.NewReader(conn)}
	status := 0
	if request.Write(conn) == nil {
		if response, err := http.ReadResponse(tunnel.Reader, request); err == nil { //nolint:bodyclose // the body is the tunnel
			status = response.StatusCode
		}
	}
	if status != http.StatusOK {
		conn.Close()
		return nil, fmt.Errorf("the upstream proxy refused, with status %d", status)
	}
	return tunnel, nil
}

func (g *Gateway) dialTLS(ctx context.Context, rules *ruleSet, to endpoint, protocols ...string) (net.Conn, error) {
	conn, err := g.dial(ctx, rules, to)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	secure := tls.Client(conn, &tls.Config{ServerName: to.host, RootCAs: cmp.Or(rules.route(to).RootCAs, g.opts.RootCAs), NextProtos: protocols})
	if err := secure.HandshakeContext(ctx); err != nil {
		conn.Close()
		return nil, err
	}
	return secure, nil
}

package egress

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/netip"
	"net/url"
	"sync"
	"sync/atomic"
)

// Options are the part of a gateway's setup that the program's author decides.
type Options struct {
	// Sandbox is given to events, approvals and handlers.
	Sandbox string
	// Identity is generated at random if nil.
	Identity *Identity
	// Spent counts against the policy's budgets from the start, for a gateway that replaces an earlier gateway.
	Spent Spent

	// OnEvent receives each event. It is called concurrently, and traffic waits for it to return.
	OnEvent func(Event)
	// Approve decides on a [Connection] to a host that no rule names. The connection waits for the answer, which
	// stands until the policy is next set.
	Approve func(ctx context.Context, asked Event) bool
	// Decide makes the final decision on each [Connection], [Request], [ModelCall] and [Lookup] that the policy
	// allows, before any data leaves. It is called concurrently, and an error refuses. If done is not nil, it gets the
	// event again when the connection or request has ended.
	Decide func(ctx context.Context, asked Event) (done func(Event), _ error)

	// OnValue is told of each credential that passes the gateway although no source of the policy gave it: what a signer
	// has found, and the tokens that an OAuth endpoint has issued.
	OnValue func(name, value string)

	// RootCAs verify upstream servers. The default is the host's own.
	RootCAs *x509.CertPool
	// Proxy is an upstream HTTP or HTTPS proxy, which routes do not use. It is
	// asked for the address that the gateway checked, unless ProxyResolves is set:
	// then it is given the name, and must keep guests from private addresses itself.
	Proxy         *url.URL
	ProxyResolves bool

	// DialLink connects to a port of the sandbox that a [Link] names. Package sandbox sets it for each of its gateways.
	DialLink func(ctx context.Context, name string, port int) (net.Conn, error)

	// Resolver and Dial replace those of package net.
	Resolver Resolver
	Dial     func(ctx context.Context, network, address string) (net.Conn, error)
}

// A Resolver looks up names, as a [net.Resolver] does.
type Resolver interface {
	LookupNetIP(ctx context.Context, network, host string) ([]netip.Addr, error)
}

// A Gateway is one guest's only way out. It is safe for concurrent use.
type Gateway struct {
	opts Options
	// hostAddresses is a field so that tests can replace it.
	hostAddresses func() ([]netip.Addr, error)
	// trafficBytes counts against Policy.MaxBytes.
	trafficBytes atomic.Int64
	// upstreamConns counts the connections to servers that are open or being dialed.
	upstreamConns atomic.Int64
	// lookups counts the look-ups in progress.
	lookups atomic.Int64
	// current may be read at any time, and is replaced only under mu.
	current atomic.Pointer[activePolicy]
	used    usedValues
	tokens  tokenBudget
	// heldBytes counts the bytes of model calls' bodies that are in memory.
	heldBytes atomic.Int64

	mu       sync.Mutex // guards sessions, closed, and each session's requests
	sessions map[*session]struct{}
	closed   bool
	serving  sync.WaitGroup // counts the sessions, for Close
}

// An activePolicy is a compiled policy with the state that is dropped when the policy is replaced.
type activePolicy struct {
	*ruleSet
	upstream  upstream
	approvals approvals
}

// New returns a gateway, which must be closed.
func New(policy Policy, opts Options) (_ *Gateway, err error) {
	if opts.Proxy != nil && (opts.Proxy.Scheme != "http" && opts.Proxy.Scheme != "https" || opts.Proxy.Hostname() == "") {
		return nil, fmt.Errorf("proxy %s must be an http or https URL", opts.Proxy.Redacted())
	}
	if opts.Identity == nil {
		if opts.Identity, err = NewIdentity(); err != nil {
			return nil, err
		}
	}
	if opts.OnEvent == nil {
		opts.OnEvent = func(Event) {}
	}
	if opts.Resolver == nil {
		opts.Resolver = net.DefaultResolver
	}
	if opts.Dial == nil {
		opts.Dial = new(net.Dialer).DialContext
	}
	g := &Gateway{opts: opts, hostAddresses: hostAddresses, sessions: map[*session]struct{}{}}
	g.trafficBytes.Store(max(0, opts.Spent.Bytes))
	g.tokens.used = max(0, opts.Spent.Tokens)
	if err := g.SetPolicy(policy); err != nil {
		return nil, err
	}
	return g, nil
}

// Identity returns the gateway's authority and placeholders.
func (g *Gateway) Identity() *Identity { return g.opts.Identity }

// Env returns the guest's variables: each secret's placeholder, and what the brokers' clients need. It calls no [Func].
func (g *Gateway) Env() map[string]string {
	env := map[string]string{}
	rules := g.current.Load()
	for _, b := range rules.brokers {
		if b.Env != nil {
			maps.Copy(env, b.Env(g.opts.Identity, b.Name))
		}
	}
	for _, secret := range rules.secrets {
		env[secret.name] = g.opts.Identity.PlaceholderFor(secret.name, g.knownValues(context.Background(), secret)[0])
	}
	return env
}

// Spent is what counts against [Policy.MaxBytes] and [Policy.MaxTokens].
type Spent struct {
	Bytes, Tokens int64
}

// Spent returns what the guest has used so far. A model call in progress counts as all that it may cost.
func (g *Gateway) Spent() Spent {
	g.tokens.mu.Lock()
	defer g.tokens.mu.Unlock()
	return Spent{Bytes: g.trafficBytes.Load(), Tokens: g.tokens.used + g.tokens.reserved}
}

// SetPolicy replaces the policy. It closes each connection that the new policy would deny, route elsewhere, or
// need to inspect.
func (g *Gateway) SetPolicy(policy Policy) error {
	rules, err := policy.compile()
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	old := g.current.Swap(&activePolicy{ruleSet: rules, upstream: g.newUpstream(rules)})
	for s := range g.sessions {
		if !s.survivesLocked(old.ruleSet, rules) {
			s.end(deny(s.to, Revoked))
		}
	}
	if old != nil {
		old.upstream.retire()
	}
	return nil
}

var errClosed = errors.New("egress: the gateway is closed")

// Close ends every connection, and waits until all have ended.
func (g *Gateway) Close() error {
	g.mu.Lock()
	g.closed = true
	for s := range g.sessions {
		s.end(errClosed)
	}
	g.mu.Unlock()
	g.serving.Wait()
	g.current.Load().upstream.retire()
	return nil
}

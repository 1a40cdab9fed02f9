package egress

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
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
	// Identity is made at random if it is nil.
	Identity *Identity
	// Spent is counted against the policy's budgets from the start, for a gateway that takes another's place.
	Spent Spent

	// OnEvent is called concurrently, and traffic waits for it.
	OnEvent func(Event)
	// Approve decides on a [Connection] to a host that no rule names, which waits for it.
	// Its answer stands until the policy is next set.
	Approve func(ctx context.Context, asked Event) bool
	// Decide has the last word on each [Connection], [Request] and [ModelCall] that the
	// policy allows, before any of it leaves. It is called concurrently, and an error
	// refuses. It may return a function, which gets the event again once that is over.
	Decide func(ctx context.Context, asked Event) (done func(Event), _ error)

	// RootCAs verify upstream servers. The default is the host's own.
	RootCAs *x509.CertPool
	// Proxy is an upstream HTTP or HTTPS proxy, which routes do not use. It is
	// asked for the address that the gateway checked, unless ProxyResolves is set:
	// then it is given the name, and must keep guests from private addresses itself.
	Proxy         *url.URL
	ProxyResolves bool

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
	opts         Options
	ownAddresses func() ([]netip.Addr, error)
	carried      atomic.Int64
	upstreams    atomic.Int64
	current      atomic.Pointer[regime]
	used         usedValues
	tokens       tokenBudget
	// heldBytes counts the model calls that are in memory.
	heldBytes atomic.Int64

	mu       sync.Mutex
	sessions map[*session]struct{}
	closed   bool
	serving  sync.WaitGroup
}

// A regime is a policy, with all that lasts only as long as it does.
type regime struct {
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
	g := &Gateway{opts: opts, ownAddresses: ownAddresses, sessions: map[*session]struct{}{}}
	g.carried.Store(max(0, opts.Spent.Bytes))
	g.tokens.used = max(0, opts.Spent.Tokens)
	if err := g.SetPolicy(policy); err != nil {
		return nil, err
	}
	return g, nil
}

// Identity returns the gateway's authority and placeholders.
func (g *Gateway) Identity() *Identity { return g.opts.Identity }

// Env returns each secret's placeholder, by name.
func (g *Gateway) Env() map[string]string {
	env := map[string]string{}
	for _, secret := range g.current.Load().secrets {
		env[secret.name] = g.opts.Identity.Placeholder(secret.name)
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
	return Spent{Bytes: g.carried.Load(), Tokens: g.tokens.used + g.tokens.reserved}
}

// SetPolicy replaces the policy. It closes each connection that the new one
// would deny, send elsewhere, or have to look inside.
func (g *Gateway) SetPolicy(policy Policy) error {
	rules, err := policy.compile()
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	old := g.current.Swap(&regime{ruleSet: rules, upstream: g.newUpstream(rules)})
	for s := range g.sessions {
		if !s.survives(old.ruleSet, rules) {
			s.end(deny(s.to, Revoked))
		}
	}
	if old != nil {
		old.upstream.retire()
	}
	return nil
}

var errClosed = errors.New("the gateway is closed")

// Close ends every connection, and waits for that.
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

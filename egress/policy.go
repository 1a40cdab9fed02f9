// Package egress decides what a guest may reach, and adds secrets to its requests, so that the guest never
// holds them. A [Policy] says what is allowed, and a [Gateway] enforces the policy on the host. Package sandbox
// gives each sandbox a gateway; a gateway also works by itself.
//
// The guest holds a placeholder for each secret, which the gateway replaces with the real value. To inspect a
// connection is to end its TLS at the gateway and check each request. Upstream is the side of the real servers.
package egress

import (
	"crypto/x509"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
)

// ErrInvalid is matched by every fault in a policy.
var ErrInvalid = errors.New("egress: invalid policy")

// A Policy says what a guest may reach. The zero value allows nothing.
type Policy struct {
	// Allow and Deny hold rules, and Deny wins. A rule is
	//
	//	[METHOD,... ]HOST[:PORT,...][/PATH]    or    @GROUP
	//
	// HOST is a name, or "*.domain" for every name below the domain. PORT is a
	// number, a range such as 8000-8999, or "*"; without one, a rule allows 80
	// and 443, or denies every port. PATH is exact, unless it ends in "/*".
	// The methods git-fetch and git-push stand for git's requests to the repository at PATH.
	Allow, Deny []string
	// Groups names lists of rules.
	Groups map[string][]string
	// AllowAll allows every public host, on every port.
	AllowAll bool

	Routes  []Route
	Secrets []Secret
	Brokers []Broker
	Links   []Link

	// InspectAll opens TLS for every host, and not only where a secret, a
	// method or a path needs it.
	InspectAll bool
	// Strict blocks a placeholder in a body, which otherwise passes and is reported.
	Strict bool

	// MaxConnections bounds the connections that are open at once. The default is 256.
	MaxConnections int
	// MaxBytes, if set, bounds all that a gateway carries, in both directions.
	MaxBytes int64
	// MaxTokens, if set, refuses model calls once a gateway's calls have cost that many tokens, input and output
	// together. It covers the hosts that are inspected, and adds the model makers' own hosts to those.
	MaxTokens int64
}

// A Route sends a name to a place that is not public. It allows nothing by itself.
type Route struct {
	// Host is HOST[:PORT,...], as in a rule. The default port is 443.
	Host string
	// Address is an ADDR:PORT, which can never be link-local or a cloud's metadata service.
	Address string
	// RootCAs, if set, verify Address wherever the gateway speaks TLS to it.
	RootCAs *x509.CertPool
	// Handler answers in place of an Address. [Caller] tells it who asks.
	Handler http.Handler
	// Conn serves each connection, in any protocol. If there is an Address too, [Conn.Dial] leads there.
	Conn ConnHandler
	// Inspect has the gateway open HTTPS to this host, so that a guest which does not trust RootCAs can reach it.
	Inspect bool

	_ [0]func() // keeps Route from being compared, so that it can gain fields of any type
}

// Check reports the first fault in a policy, such as a rule that could never match.
func (p Policy) Check() error {
	_, err := p.compile()
	return err
}

// Allows says, without the network, whether any connection to a host could pass.
func (p Policy) Allows(host string, port int) bool {
	rules, err := p.compile()
	if err != nil {
		return false
	}
	host, err = normalize(host)
	return err == nil && rules.accessTo(endpoint{host, port}) == allowed
}

// An endpoint is a host name, as normalize returns it, and a port.
type endpoint struct {
	host string
	port int
}

func (e endpoint) String() string { return fmt.Sprintf("%s:%d", e.host, e.port) }

// A ruleSet is a policy that has been checked. It never changes.
type ruleSet struct {
	allow, deny []rule
	routes      []route
	secrets     []binding
	brokers     []boundBroker
	links       []boundLink

	allowAll, inspectAll, strict bool
	maxConnections               int
	maxBytes, maxTokens          int64
}

// A route is a [Route] with its Host parsed.
type route struct {
	Route
	rule rule
}

const (
	maxRules              = 10_000
	defaultMaxConnections = 256
)

// compile validates and parses p. Its error lists the first fault of each part of the policy.
func (p Policy) compile() (*ruleSet, error) {
	s := &ruleSet{
		allowAll: p.AllowAll, inspectAll: p.InspectAll, strict: p.Strict, maxConnections: p.MaxConnections,
		maxBytes: p.MaxBytes, maxTokens: p.MaxTokens,
	}
	if s.maxConnections == 0 {
		s.maxConnections = defaultMaxConnections
	}
	var allowErr, denyErr error
	s.allow, allowErr = p.expand(p.Allow, webPorts)
	s.deny, denyErr = p.expand(p.Deny, allPorts)
	linksErr := s.addLinks(p.Links)
	routesErr := s.addRoutes(p.Routes)
	secretsErr := s.addSecrets(p.Secrets)
	brokersErr := s.addBrokers(p.Brokers)
	err := errors.Join(allowErr, denyErr, linksErr, routesErr, secretsErr, brokersErr)
	if p.MaxConnections < 0 || p.MaxBytes < 0 || p.MaxTokens < 0 {
		err = errors.Join(err, errors.New("a limit is negative"))
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrInvalid, err)
	}
	return s, nil
}

// expand parses rules, and replaces each @GROUP with the group's members.
func (p Policy) expand(texts []string, defaultPorts []portRange) (rules []rule, _ error) {
	for _, text := range texts {
		members := []string{text}
		if name, isGroup := strings.CutPrefix(strings.TrimSpace(text), "@"); isGroup {
			members = p.Groups[name]
			if len(members) == 0 {
				return nil, fmt.Errorf("group %q is unknown or empty", name)
			}
		}
		for _, member := range members {
			r, err := parseRule(member, defaultPorts)
			if err != nil {
				return nil, err
			}
			rules = append(rules, r)
			if len(rules) > maxRules {
				return nil, fmt.Errorf("more than %d rules", maxRules)
			}
		}
	}
	return rules, nil
}

// addRoutes validates routes and adds them to s.
func (s *ruleSet) addRoutes(routes []Route) error {
	if len(routes) > maxRules {
		return fmt.Errorf("more than %d routes", maxRules)
	}
	for _, r := range routes {
		parsed, err := parseRule(r.Host, securePort)
		switch {
		case err != nil:
			return err
		case parsed.hasMethodOrPath():
			err = errors.New("a route has no method or path")
		case (r.Handler == nil) == (r.Address == "" && r.Conn == nil):
			err = errors.New("a route needs either an address or a handler")
		case r.Address != "":
			err = checkRouteAddress(r.Address)
		}
		if err != nil {
			return fmt.Errorf("route for %q: %w", r.Host, err)
		}
		s.routes = append(s.routes, route{r, parsed})
	}
	return nil
}

// An access is what the rules say about connections to an endpoint.
type access int

const (
	unlisted access = iota
	allowed
	denied
)

// accessTo decides on a connection. Rules about requests are left to [ruleSet.permits].
func (s *ruleSet) accessTo(to endpoint) access {
	switch {
	case slices.ContainsFunc(s.deny, func(r rule) bool { return r.covers(to) && !r.hasMethodOrPath() }):
		return denied
	case s.allowAll, slices.ContainsFunc(s.allow, func(r rule) bool { return r.covers(to) }):
		return allowed
	}
	return unlisted
}

// restrictsRequests reports whether some requests to an endpoint are allowed and others not.
func (s *ruleSet) restrictsRequests(to endpoint) bool {
	narrow := func(r rule) bool { return r.covers(to) && r.hasMethodOrPath() }
	return slices.ContainsFunc(s.deny, narrow) || slices.ContainsFunc(s.allow, narrow) && !s.allowsWhole(to)
}

// allowsWhole reports whether an Allow rule covers every request to an endpoint.
func (s *ruleSet) allowsWhole(to endpoint) bool {
	return s.allowAll || slices.ContainsFunc(s.allow, func(r rule) bool { return r.covers(to) && !r.hasMethodOrPath() })
}

// permits decides on a request over a connection that was let through.
func (s *ruleSet) permits(to endpoint, req *http.Request) bool {
	if !s.restrictsRequests(to) {
		return true
	}
	if isAmbiguousRequest(req) ||
		slices.ContainsFunc(s.deny, func(r rule) bool { return r.covers(to) && r.matchesLoosely(req) }) {
		return false
	}
	// A connection to an unlisted endpoint exists only because the whole host was approved.
	return s.allowsWhole(to) || s.accessTo(to) == unlisted ||
		slices.ContainsFunc(s.allow, func(r rule) bool { return r.covers(to) && r.matches(req) })
}

// inspects reports whether the gateway must see the requests inside TLS connections to an endpoint.
func (s *ruleSet) inspects(to endpoint) bool {
	return s.inspectAll || s.restrictsRequests(to) || s.route(to).Handler != nil ||
		s.route(to).Inspect && to.port == 443 || len(s.brokersOf(to)) > 0 ||
		s.maxTokens > 0 && wellKnownModelHosts.MatchString(to.host) ||
		slices.ContainsFunc(s.secrets, func(b binding) bool { return b.covers(to) })
}

// route returns the first route that covers an endpoint, or the zero value.
func (s *ruleSet) route(to endpoint) Route {
	for _, r := range s.routes {
		if r.rule.covers(to) {
			return r.Route
		}
	}
	return Route{}
}

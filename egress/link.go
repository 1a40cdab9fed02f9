package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/relay"
)

// A Link lets a guest connect to another sandbox, and needs no Allow rule. It is one-way. [Options.DialLink] finds the
// target at each connection, so a link outlasts its target's pause.
type Link struct {
	// Name is the target's. In a ceiling it may end in "*", for all names that start so.
	Name string
	// Alias is the host name that the guest uses. The default is Name.
	Alias string
	// Ports, if set, are the only TCP ports that may be reached.
	Ports []int
}

// A boundLink is a link that has been checked.
type boundLink struct {
	Link
	rule rule
}

// addLinks validates links, and adds a rule and a route for each. Those come before all other routes.
func (s *ruleSet) addLinks(links []Link) error {
	if len(links) > maxRules {
		return fmt.Errorf("more than %d links", maxRules)
	}
	for _, l := range links {
		b, err := l.bind()
		if err != nil {
			return fmt.Errorf("link to %.80q: %w", l.Name, err)
		}
		clashes := func(other boundLink) bool { return other.rule.host == b.rule.host && other.Name != b.Name }
		if slices.ContainsFunc(s.links, clashes) {
			return fmt.Errorf("two links are both called %s", b.rule.host)
		}
		s.links = append(s.links, b)
		if !strings.HasSuffix(l.Name, "*") {
			s.allow = append(s.allow, b.rule)
			s.routes = append(s.routes, route{Route{Host: b.rule.host, Conn: linkTarget(l.Name)}, b.rule})
		}
	}
	return nil
}

func (l Link) bind() (b boundLink, err error) {
	b = boundLink{l, rule{ports: allPorts, isLink: true}}
	if len(l.Ports) > 0 {
		b.rule.ports = nil
	}
	for _, port := range l.Ports {
		if port < 1 || port > 65535 {
			return b, fmt.Errorf("%d is not a port", port)
		}
		b.rule.ports = append(b.rule.ports, portRange{port, port})
	}
	if strings.HasSuffix(l.Name, "*") {
		b.rule.host = l.Name
		return b, nil
	}
	if b.rule.host, err = normalize(cmp.Or(l.Alias, l.Name)); err != nil || l.Name == "" || b.rule.host == "localhost" {
		return b, errors.New("it needs a name, and an alias if that is no host name")
	}
	return b, nil
}

// within reports whether a ceiling's link has the target and the ports of b.
func (b boundLink) within(limit boundLink) bool {
	prefix, isPattern := strings.CutSuffix(limit.Name, "*")
	limit.rule.host = b.rule.host // the alias is the guest's own business
	return (b.Name == limit.Name || isPattern && strings.HasPrefix(b.Name, prefix)) && b.rule.within(limit.rule)
}

// A linkTarget is the [ConnHandler] of a link to the sandbox with that name.
type linkTarget string

func (name linkTarget) ServeConn(ctx context.Context, c *Conn) error {
	dial := c.session.gateway.opts.DialLink
	if dial == nil {
		return errors.New("the gateway has no sandboxes to link to")
	}
	target, err := dial(ctx, string(name), c.Port)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, func() { target.Close() })()
	relay.Join(c, target)
	return nil
}

// linkedTo returns the name of the sandbox that an endpoint leads to, or "".
func (s *ruleSet) linkedTo(to endpoint) linkTarget {
	name, _ := s.route(to).Conn.(linkTarget)
	return name
}

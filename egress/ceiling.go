package egress

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
)

// Under returns p as it may be used under a ceiling, or an error that names what exceeds the ceiling.
// It is for a policy that came from a file or a client.
//
// Each rule must lie within one of the ceiling's, each route to an address must
// be one of the ceiling's, each secret must be read and sent as one of the
// ceiling's is, each broker must have the source and the URL of one, and each link the target and ports of one.
// Handlers and functions are code, so they are not bounded. The ceiling's Deny rules, routes, limits and strictness are
// added.
func (p Policy) Under(ceiling Policy) (Policy, error) {
	asked, err := p.compile()
	if err != nil {
		return p, err
	}
	limit, err := ceiling.compile()
	if err != nil {
		return p, err
	}
	if err := asked.within(limit); err != nil {
		return p, err
	}
	p.Routes = slices.Concat(ceiling.Routes, p.Routes)
	p.Deny = slices.Clone(p.Deny)
	for _, text := range ceiling.Deny {
		if name, isGroup := strings.CutPrefix(strings.TrimSpace(text), "@"); isGroup {
			p.Deny = append(p.Deny, ceiling.Groups[name]...) // p could give the name another meaning
		} else {
			p.Deny = append(p.Deny, text)
		}
	}
	p.InspectAll = p.InspectAll || ceiling.InspectAll
	p.Strict = p.Strict || ceiling.Strict
	p.MaxConnections = min(asked.maxConnections, limit.maxConnections)
	if ceiling.MaxBytes > 0 {
		p.MaxBytes = min(cmp.Or(p.MaxBytes, ceiling.MaxBytes), ceiling.MaxBytes)
	}
	if ceiling.MaxTokens > 0 {
		p.MaxTokens = min(cmp.Or(p.MaxTokens, ceiling.MaxTokens), ceiling.MaxTokens)
	}
	return p, nil
}

// within returns an error that names the first thing which s allows and limit does not.
func (s *ruleSet) within(limit *ruleSet) error {
	if s.allowAll && !limit.allowAll {
		return errors.New("egress to every host")
	}
	for _, r := range s.allow {
		if !r.isLink && !limit.allowAll && !r.withinAny(limit.allow) {
			return fmt.Errorf("egress to %s", r.host)
		}
	}
	for _, r := range s.routes {
		coversRoute := func(m route) bool { return m.Address == r.Address && r.rule.within(m.rule) }
		if r.Address != "" && !slices.ContainsFunc(limit.routes, coversRoute) {
			return fmt.Errorf("a route from %s to %s", r.Host, r.Address)
		}
	}
	for _, b := range s.secrets {
		if _, isCode := b.source.(Func); !isCode && b.source != nil && !slices.ContainsFunc(limit.secrets, b.within) {
			return fmt.Errorf("the source, hosts or headers of secret %s", b.name)
		}
	}
	for _, l := range s.links {
		if !slices.ContainsFunc(limit.links, l.within) {
			return fmt.Errorf("a link to %s", l.Name)
		}
	}
	for _, b := range s.brokers {
		if !b.within(limit.brokers) {
			return fmt.Errorf("broker %s, for %s", b.Name, b.URL)
		}
	}
	return nil
}

// within reports whether b has the source of limit, and none but its headers and hosts.
func (b binding) within(limit binding) bool {
	_, isCode := limit.source.(Func) // comparing functions would panic
	return !isCode && b.source == limit.source && isSubset(b.places, limit.places) &&
		!slices.ContainsFunc(b.rules, func(r rule) bool { return !r.withinAny(limit.rules) })
}

func isSubset[T comparable](some, all []T) bool {
	return !slices.ContainsFunc(some, func(s T) bool { return !slices.Contains(all, s) })
}

func (r rule) withinAny(rules []rule) bool {
	return slices.ContainsFunc(rules, func(wide rule) bool { return !wide.isLink && r.within(wide) })
}

// within reports whether wide matches everything that r matches.
func (r rule) within(wide rule) bool {
	// A git preset's requests are below its path, so a rule for exactly that path does not have them.
	isPreset := func(method string) bool { return gitServices[method] != "" }
	if slices.ContainsFunc(r.methods, isPreset) && wide.methods == nil && wide.path != "" && !wide.tree {
		return false
	}
	isOtherPort := func(p portRange) bool {
		return !slices.ContainsFunc(wide.ports, func(w portRange) bool { return w.first <= p.first && p.last <= w.last })
	}
	return r.hasHostsWithin(wide) && !slices.ContainsFunc(r.ports, isOtherPort) &&
		(wide.methods == nil || r.methods != nil && isSubset(r.methods, wide.methods)) &&
		(wide.path == "" || r.path == wide.path && !r.tree || wide.tree && strings.HasPrefix(r.path, wide.path))
}

func (r rule) hasHostsWithin(wide rule) bool {
	return r.host == wide.host && r.below == wide.below || wide.below && isBelow(r.host, wide.host)
}

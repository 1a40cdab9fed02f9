package egress

import (
	"context"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"

	"github.com/sandbox/sandbox/internal/text/printable"
)

// maxLookups bounds the look-ups that one gateway has in progress.
const maxLookups = 32

// serviceLabels matches the start of an SRV record's name, as in "_mongodb._tcp.". A service's name is short, so little
// else can be sent in its place.
var serviceLabels = regexp.MustCompile(`^_[a-z0-9-]{1,15}\._(tcp|udp)\.`)

// A RecordResolver is a [Resolver] that also finds SRV and TXT records, as a [net.Resolver] does. With any other
// Resolver, no name has such records.
type RecordResolver interface {
	Resolver
	LookupSRV(ctx context.Context, service, proto, name string) (string, []*net.SRV, error)
	LookupTXT(ctx context.Context, name string) ([]string, error)
}

// LookupSRV returns the SRV records of a name such as "_mongodb._tcp.db.example", if an Allow rule names the host after
// its first two labels. Any other name is never looked up, and a host that has a route has no records. The records'
// targets are allowed no more than before.
func (g *Gateway) LookupSRV(ctx context.Context, name string) (records []*net.SRV, _ error) {
	err := g.lookUp(ctx, "SRV", name, func(ctx context.Context, resolver RecordResolver, name string) (err error) {
		_, records, err = resolver.LookupSRV(ctx, "", "", name)
		return err
	})
	return records, err
}

// LookupTXT returns the TXT records of a name, under the same rules as [Gateway.LookupSRV].
func (g *Gateway) LookupTXT(ctx context.Context, name string) (records []string, _ error) {
	err := g.lookUp(ctx, "TXT", name, func(ctx context.Context, resolver RecordResolver, name string) (err error) {
		records, err = resolver.LookupTXT(ctx, name)
		return err
	})
	return records, err
}

// A query asks a resolver for the records of one type, and keeps them.
type query func(ctx context.Context, resolver RecordResolver, name string) error

// lookUp decides on a look-up, runs it, and emits its event.
func (g *Gateway) lookUp(ctx context.Context, recordType, asked string, run query) error {
	event := Event{Kind: Lookup, Method: recordType}
	name, err := normalize(asked)
	if err != nil {
		to := endpoint{host: printable.Line(asked[:min(len(asked), maxName)])}
		return g.report(to, event, deny(to, NotAName))
	}
	to := endpoint{host: name}
	inProgress := g.lookups.Add(1)
	defer g.lookups.Add(-1)
	if inProgress > maxLookups {
		return g.report(to, event, deny(to, TooManyConnections))
	}
	host := name
	if recordType == "SRV" {
		host = serviceLabels.ReplaceAllString(name, "")
	}
	if err := g.admitLookup(host, name); err != nil {
		return g.report(to, event, err)
	}
	done, err := g.decide(ctx, to, event)
	if err != nil {
		return g.report(to, event, err)
	}
	if !g.current.Load().routesHost(host) {
		err = g.resolve(ctx, name, run)
	}
	if err != nil {
		event.Error = err.Error()
	}
	g.emit(to, event)
	done(g.stamp(to, event))
	return err
}

// admitLookup checks a look-up of name against the rules for host, and counts the name as traffic.
func (g *Gateway) admitLookup(host, name string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return errClosed
	}
	rules := g.current.Load()
	isServiceDenied := name != host && rules.accessTo(endpoint{name, 53}) == denied // a rule without a port has them all
	if isServiceDenied || !rules.namesHost(host) {
		return deny(endpoint{host: name}, NotAllowed)
	}
	if total := g.trafficBytes.Add(int64(len(name))); rules.maxBytes > 0 && total > rules.maxBytes {
		return deny(endpoint{host: name}, TooManyBytes)
	}
	return nil
}

// resolve runs a query. A name without records is no error, and no error names the host's own servers.
func (g *Gateway) resolve(ctx context.Context, name string, run query) error {
	resolver, ok := g.opts.Resolver.(RecordResolver)
	if !ok {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	err := run(ctx, resolver, name+".") // the final dot stops the resolver from trying the host's search domains
	if failure, ok := errors.AsType[*net.DNSError](err); err == nil || ok && failure.IsNotFound {
		return nil
	}
	return fmt.Errorf("%s does not resolve", name)
}

// namesHost reports whether an Allow rule names a host, at a port that is not denied. AllowAll does not count: it is
// for public hosts, and the host's resolver may know private ones.
func (s *ruleSet) namesHost(host string) bool {
	return slices.ContainsFunc(s.allow, func(r rule) bool {
		return slices.ContainsFunc(r.ports, func(ports portRange) bool {
			to := endpoint{host, ports.first}
			return !r.isLink && r.covers(to) && s.accessTo(to) == allowed
		})
	})
}

// routesHost reports whether a route takes the place of DNS for a host, at any port.
func (s *ruleSet) routesHost(host string) bool {
	return slices.ContainsFunc(s.routes, func(r route) bool {
		return r.rule.covers(endpoint{host, r.rule.ports[0].first})
	})
}

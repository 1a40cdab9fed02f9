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

// LookupSRV returns the SRV records of a name such as "_mongodb._tcp.db.example", if the policy allows the host after
// its first two labels. A name that is not allowed is never looked up. The records' targets are allowed no more than
// before.
func (g *Gateway) LookupSRV(ctx context.Context, name string) (records []*net.SRV, _ error) {
	err := g.lookUp(ctx, "SRV", name, func(ctx context.Context, resolver RecordResolver, name string) (err error) {
		_, records, err = resolver.LookupSRV(ctx, "", "", name)
		return err
	})
	return records, err
}

// LookupTXT returns the TXT records of a name that the policy allows. Any other name is never looked up.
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
	if err := g.admitLookup(recordType, name); err != nil {
		return g.report(to, event, err)
	}
	done, err := g.decide(ctx, to, event)
	if err != nil {
		return g.report(to, event, err)
	}
	if err = g.resolve(ctx, name, run); err != nil {
		event.Error = err.Error()
	}
	g.emit(to, event)
	done(g.stamp(to, event))
	return err
}

// admitLookup checks a look-up against the rules, and counts the name as traffic.
func (g *Gateway) admitLookup(recordType, name string) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.closed {
		return errClosed
	}
	rules := g.current.Load()
	host := name
	if recordType == "SRV" {
		host = serviceLabels.ReplaceAllString(name, "")
	}
	if !rules.allowsSomePort(host) || rules.accessTo(endpoint{name, dnsPort}) == denied && name != host {
		return deny(endpoint{host: name}, NotAllowed)
	}
	if total := g.trafficBytes.Add(int64(len(name))); rules.maxBytes > 0 && total > rules.maxBytes {
		return deny(endpoint{host: name}, TooManyBytes)
	}
	return nil
}

// dnsPort stands for any port when a rule is tried on the name of a service.
const dnsPort = 53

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

// allowsSomePort reports whether the policy allows a host at the first port of one of its rules, or with AllowAll
// at the port of HTTPS.
func (s *ruleSet) allowsSomePort(host string) bool {
	if s.allowAll {
		return s.accessTo(endpoint{host, 443}) == allowed
	}
	return slices.ContainsFunc(s.allow, func(r rule) bool {
		return slices.ContainsFunc(r.ports, func(ports portRange) bool {
			to := endpoint{host, ports.first}
			return r.covers(to) && s.accessTo(to) == allowed
		})
	})
}

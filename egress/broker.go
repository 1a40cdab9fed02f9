package egress

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/text/printable"
)

// A Broker logs in on a guest's behalf, in a protocol whose credential is not a plain header. Like a [Secret], it
// allows no host by itself. Packages pgbroker, sshbroker and awsbroker have the protocols.
type Broker struct {
	// Name stands for the credential in events and in the record. Several brokers may share a name and a source.
	Name string
	// Source is read at each use. A protocol that finds its own credentials needs none.
	Source Source
	// Protocol says where the credential goes, and what it may be used for.
	Protocol Protocol
}

// A Protocol is what a [Broker] speaks, with its host, its user and its limits.
type Protocol interface {
	// Bind checks the settings. It is called each time that a policy is compiled, so it must not wait.
	Bind() (Binding, error)
}

// A Binding is how a [Protocol] joins a gateway. It has either a Conn or a Signer.
type Binding struct {
	// URL says all that the broker allows, and holds no credential. Records show it, and ceilings compare it.
	URL string
	// Host is HOST[:PORT], as in a rule. The default port is 443.
	Host string
	// NeedsSource refuses a broker that has none.
	NeedsSource bool
	// Env, if set, returns the variables that the guest's clients need. name is the broker's.
	Env func(id *Identity, name string) map[string]string

	// Conn serves every connection to Host, as that of a [Route] does. If several brokers share a host, the first one's
	// serves them all, and finds them in [Conn.Brokers].
	Conn ConnHandler
	// Signer is offered each HTTPS request to Host.
	Signer Signer
}

// A Signer signs again the requests that a guest has signed with placeholders.
type Signer interface {
	// Claim returns nil for a request that is not the signer's. It may replace the body. An error that comes from
	// [Refuse] denies the request.
	Claim(req *http.Request, id *Identity) (Sign, error)
}

// Sign puts the real signature on a request that has been allowed, and that the gateway will not change again.
type Sign func(req *http.Request) (Signed, error)

// Signed says what must be kept from the guest after a request has been signed.
type Signed struct {
	// Credentials are kept out of saves and records. Sent are masked in the response.
	Credentials, Sent []string
	// NeverEchoes says that a successful response cannot quote the request, and so may pass as it is. The guest could
	// have misled the signer, so that holds only for a response that shows itself to come from storage.
	NeverEchoes bool
}

// Refuse returns the error with which a broker denies something. The guest is shown why.
func Refuse(format string, args ...any) error {
	return &Denial{Reason: BrokerRefused, Detail: fmt.Sprintf(format, args...)}
}

// A boundBroker is a broker that has been checked.
type boundBroker struct {
	Broker
	Binding
	rule rule
}

// addBrokers validates brokers and adds them to s.
func (s *ruleSet) addBrokers(brokers []Broker) error {
	if len(brokers) > maxSecrets {
		return fmt.Errorf("more than %d brokers", maxSecrets)
	}
	for _, broker := range brokers {
		b, err := broker.bind()
		if err == nil {
			err = s.checkOverlap(b)
		}
		if err != nil {
			return fmt.Errorf("broker %.64q: %w", broker.Name, err)
		}
		s.brokers = append(s.brokers, b)
	}
	return nil
}

func (b Broker) bind() (bound boundBroker, err error) {
	bound.Broker = b
	if _, err := (Secret{Name: b.Name, Source: b.Source}).bind(); err != nil {
		return bound, err
	}
	if b.Protocol == nil {
		return bound, errors.New("the broker has no protocol")
	}
	if bound.Binding, err = b.Protocol.Bind(); err != nil {
		return bound, err
	}
	switch bound.rule, err = parseRule(bound.Host, securePort); {
	case err != nil:
		return bound, err
	case bound.rule.hasMethodOrPath(), (bound.Conn == nil) == (bound.Signer == nil):
		return bound, errors.New("a binding has a host with no method or path, and either a Conn or a Signer")
	case bound.NeedsSource && b.Source == nil:
		return bound, errNoSource
	}
	return bound, nil
}

// checkOverlap refuses a broker that another part of the policy would keep from ever being used.
func (s *ruleSet) checkOverlap(b boundBroker) error {
	for _, other := range s.brokers {
		if kindOf(other.Protocol) != kindOf(b.Protocol) && b.rule.overlaps(other.rule) {
			return fmt.Errorf("%s has a broker for another protocol", b.Host)
		}
	}
	for _, r := range s.routes {
		if b.Conn != nil && (r.Handler != nil || r.Conn != nil) && b.rule.within(r.rule) {
			return fmt.Errorf("%s has a route to a handler", b.Host)
		}
	}
	return nil
}

// kindOf names the type of a protocol, whether it is given by value or by pointer.
func kindOf(p Protocol) string { return strings.TrimPrefix(fmt.Sprintf("%T", p), "*") }

// overlaps reports whether some endpoint is covered by both rules.
func (r rule) overlaps(other rule) bool {
	sharesPort := func(p portRange) bool {
		return slices.ContainsFunc(other.ports, func(o portRange) bool { return o.first <= p.last && p.first <= o.last })
	}
	return (r.hasHostsWithin(other) || other.hasHostsWithin(r)) && slices.ContainsFunc(r.ports, sharesPort)
}

// brokersOf returns the brokers that are bound to an endpoint.
func (s *ruleSet) brokersOf(to endpoint) []boundBroker {
	return slices.DeleteFunc(slices.Clone(s.brokers), func(b boundBroker) bool { return !b.rule.covers(to) })
}

// keepsBrokers reports whether s has each broker that old has for an endpoint.
func (s *ruleSet) keepsBrokers(old *ruleSet, to endpoint) bool {
	return !slices.ContainsFunc(old.brokersOf(to), func(before boundBroker) bool {
		return !slices.ContainsFunc(s.brokers, func(now boundBroker) bool {
			return now.Name == before.Name && now.URL == before.URL && isSameSource(now.Source, before.Source)
		})
	})
}

// isSameSource takes any two functions for the same, since they cannot be compared.
func isSameSource(a, b Source) bool {
	if _, isCode := a.(Func); isCode {
		_, isCode = b.(Func)
		return isCode
	}
	return a == b
}

// within reports whether b is the same as one of a ceiling's brokers. A source that is a function is the program's own.
func (b boundBroker) within(limits []boundBroker) bool {
	if _, isCode := b.Source.(Func); isCode {
		return true
	}
	return slices.ContainsFunc(limits, func(limit boundBroker) bool {
		return isSameSource(b.Source, limit.Source) && limit.URL == b.URL
	})
}

// claim finds the broker that is to sign req, if there is one, and sets x.sign.
func (x *inspection) claim(req *http.Request) error {
	to := x.session.to
	for _, b := range x.rules.brokersOf(to) {
		if b.Signer == nil {
			continue
		}
		sign, err := b.Signer.Claim(req, x.session.gateway.opts.Identity)
		switch {
		case err != nil:
			return placeDenial(err, to, b.Name)
		case sign == nil:
			continue
		case req.URL.Scheme != "https":
			return placeDenial(Refuse("requests are signed only over HTTPS"), to, b.Name)
		}
		x.sign, x.signer = sign, b.Name
		x.injected = append(x.injected, b.Name)
		return nil
	}
	return nil
}

// signRequest calls x.sign, if a broker has claimed the request.
func (x *inspection) signRequest(req *http.Request) (Signed, error) {
	if x.sign == nil {
		return Signed{}, nil
	}
	signed, err := x.sign(req)
	for _, value := range signed.Credentials {
		x.session.gateway.noteValue(x.signer, value)
	}
	signed.NeverEchoes = signed.NeverEchoes && len(x.injectedForms) == 0
	x.injectedForms = append(x.injectedForms, slices.DeleteFunc(signed.Sent, func(s string) bool { return s == "" })...)
	return signed, placeDenial(err, x.session.to, x.signer)
}

// placeDenial completes an error from [Refuse]. It returns any other error as it is.
func placeDenial(err error, to endpoint, secrets ...string) error {
	refusal, ok := errors.AsType[*Denial](err)
	if !ok || refusal.Host != "" {
		return err
	}
	denial := deny(to, refusal.Reason, secrets...)
	denial.Detail = printable.Line(refusal.Detail[:min(len(refusal.Detail), maxDetail)])
	return denial
}

const maxDetail = 512

// noteValue tells [Options.OnValue] of a credential that no source in the policy has given.
func (g *Gateway) noteValue(name, value string) {
	if g.opts.OnValue != nil && len(value) >= minSecret {
		g.opts.OnValue(name, value)
	}
}

// Value reads the broker's credential now. Its errors never quote the value.
func (b Broker) Value(ctx context.Context) (string, error) {
	return Secret{Name: b.Name, Source: b.Source}.Value(ctx)
}

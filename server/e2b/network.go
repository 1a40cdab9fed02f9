package e2b

import (
	"cmp"
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
)

const maxNetworkRules = 1000

// A network is what a client has asked for, in E2B's terms.
type network struct {
	AllowOut            []string `json:"allowOut,omitempty"`
	DenyOut             []string `json:"denyOut,omitempty"`
	AllowInternetAccess *bool    `json:"allowInternetAccess,omitzero"`
	AllowPublicTraffic  bool     `json:"allowPublicTraffic"`
	MaskRequestHost     string   `json:"maskRequestHost,omitzero"`
}

type egressRequest struct {
	AllowOut, DenyOut              []string
	Rules, EgressProxy, DNSServers unused
}

type networkRequest struct {
	egressRequest
	AllowPublicTraffic, ExposeLocalhostPorts *bool
	MaskRequestHost                          string
	HTTPSPorts                               unused
}

func (n networkRequest) settle(allowInternetAccess *bool, isPublic bool) (network, error) {
	if n.AllowPublicTraffic != nil {
		isPublic = *n.AllowPublicTraffic
	}
	if len(n.MaskRequestHost) > 300 || n.MaskRequestHost != "" && !hostPattern.MatchString(maskedHost(n.MaskRequestHost, 1)) {
		return network{}, badRequest("maskRequestHost must be a host, in which ${PORT} is the guest's port")
	}
	return network{n.AllowOut, n.DenyOut, allowInternetAccess, isPublic, n.MaskRequestHost}, refuseUsed(map[string]unused{
		"network.rules; give the template a secret instead": n.Rules, "an egress proxy": n.EgressProxy, "dnsServers": n.DNSServers,
		"httpsPorts": n.HTTPSPorts, "hiding a guest's loopback ports": {!isOn(n.ExposeLocalhostPorts)},
	})
}

// hostsOf splits E2B's entries into host names, and the range of all addresses.
func hostsOf(entries []string) (hosts []string, hasAll bool, _ error) {
	if len(entries) > maxNetworkRules {
		return nil, false, badRequest("a list may have %d hosts", maxNetworkRules)
	}
	for _, entry := range entries {
		prefix, rangeErr := netip.ParsePrefix(entry)
		_, addressErr := netip.ParseAddr(entry)
		switch {
		case rangeErr == nil && prefix.Bits() == 0:
			hasAll = hasAll || prefix.Addr().Is4() // a guest has no IPv6 of its own
		case rangeErr == nil, addressErr == nil:
			return nil, false, unsupported(fmt.Sprintf("rules for addresses, such as %s; name the host", entry))
		case !hostPattern.MatchString(strings.TrimPrefix(entry, "*.")):
			return nil, false, badRequest("%.80q is not a host's name", entry)
		default:
			hosts = append(hosts, entry)
		}
	}
	return hosts, hasAll, nil
}

// policyOf starts from the template's, whose routes, secrets and denials always stay.
func (s *Server) policyOf(t *template, n network) (egress.Policy, error) {
	allow, allowsAll, allowErr := hostsOf(n.AllowOut)
	deny, deniesAll, denyErr := hostsOf(n.DenyOut)
	if err := cmp.Or(allowErr, denyErr); err != nil {
		return egress.Policy{}, err
	}
	policy, ceiling := t.spec.Egress, s.opts.Ceiling
	most := egress.Policy{Allow: slices.Concat(policy.Allow, ceiling.Allow), AllowAll: policy.AllowAll || ceiling.AllowAll, Groups: policy.Groups}
	if _, err := (egress.Policy{Allow: allow, AllowAll: allowsAll}).Under(most); errors.Is(err, egress.ErrInvalid) {
		return policy, err
	} else if err != nil {
		return policy, refusal(http.StatusForbidden, "this server does not allow %v", err)
	}
	if deniesAll || !isOn(n.AllowInternetAccess) {
		policy.Allow, policy.AllowAll = nil, false
	}
	policy.Allow, policy.Deny, policy.AllowAll = slices.Concat(policy.Allow, allow), slices.Concat(policy.Deny, deny), policy.AllowAll || allowsAll
	return policy, nil
}

// narrowed drops the hosts that a client can no longer ask for.
func (s *Server) narrowed(t *template, n network) network {
	n.AllowOut = slices.DeleteFunc(slices.Clone(n.AllowOut), func(host string) bool {
		_, err := s.policyOf(t, network{AllowOut: []string{host}})
		return err != nil
	})
	return n
}

func (s *Server) setNetwork(r *http.Request, e *entry) (reply, error) {
	var asked struct {
		egressRequest
		AllowInternetAccess *bool `json:"allow_internet_access"`
	}
	if err := decode(r.Body, &asked); err != nil {
		return reply{}, err
	}
	return noContent, e.whileRunning(r.Context(), func(g *guest) error {
		had := e.record.Load()
		next, err := networkRequest{egressRequest: asked.egressRequest, MaskRequestHost: had.Network.MaskRequestHost}.settle(asked.AllowInternetAccess, had.Network.AllowPublicTraffic)
		policy, policyErr := s.policyOf(s.templates[had.Template], next)
		if err := cmp.Or(err, policyErr); err != nil {
			return err
		}
		if err := g.SetEgress(r.Context(), policy); err != nil {
			return err
		}
		return e.update(func(r *record) { r.Network = next })
	})
}

package e2b

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
)

// maxNetworkRules bounds each list of hosts in a request.
const maxNetworkRules = 1000

// A network is the network settings that a client has asked for, in E2B's terms.
type network struct {
	AllowOut            []string `json:"allowOut,omitempty"`
	DenyOut             []string `json:"denyOut,omitempty"`
	AllowInternetAccess *bool    `json:"allowInternetAccess,omitzero"`
	AllowPublicTraffic  bool     `json:"allowPublicTraffic"`
	MaskRequestHost     string   `json:"maskRequestHost,omitzero"`
}

// An egressRequest is the part of a networkRequest that can be changed in a running sandbox.
type egressRequest struct {
	AllowOut, DenyOut              []string
	Rules, EgressProxy, DNSServers unsupportedField
}

// A networkRequest is the member network of a createRequest.
type networkRequest struct {
	egressRequest
	AllowPublicTraffic, ExposeLocalhostPorts *bool
	MaskRequestHost                          string
	HTTPSPorts                               unsupportedField
}

// toNetwork checks the request. The ports are public as isPublic says, unless the request decides that.
func (n networkRequest) toNetwork(allowInternetAccess *bool, isPublic bool) (network, error) {
	if n.AllowPublicTraffic != nil {
		isPublic = *n.AllowPublicTraffic
	}
	mask := n.MaskRequestHost
	if len(mask) > 300 || mask != "" && !hostPattern.MatchString(maskedHost(mask, 1)) {
		return network{}, badRequest("maskRequestHost must be a host, in which ${PORT} is the guest's port")
	}
	err := refuseIfSet(map[string]unsupportedField{
		"network.rules; give the template a secret instead": n.Rules,

		"an egress proxy":                 n.EgressProxy,
		"dnsServers":                      n.DNSServers,
		"httpsPorts":                      n.HTTPSPorts,
		"hiding a guest's loopback ports": {isSet: !onByDefault(n.ExposeLocalhostPorts)},
	})
	if err != nil {
		return network{}, err
	}
	return network{
		AllowOut: n.AllowOut, DenyOut: n.DenyOut, AllowInternetAccess: allowInternetAccess,
		AllowPublicTraffic: isPublic, MaskRequestHost: mask,
	}, nil
}

// hostsOf returns the host names in one of E2B's lists, and whether the list has the range of all addresses.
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

// policyOf returns the template's egress policy, changed as n asks. The template's routes, secrets and denials
// always stay. It refuses a host that neither the template nor the ceiling allows.
func (s *Server) policyOf(t *template, n network) (egress.Policy, error) {
	allow, allowsAll, err := hostsOf(n.AllowOut)
	if err != nil {
		return egress.Policy{}, err
	}
	deny, deniesAll, err := hostsOf(n.DenyOut)
	if err != nil {
		return egress.Policy{}, err
	}
	policy := t.spec.Egress
	most := egress.Policy{
		Allow:    slices.Concat(policy.Allow, s.opts.Ceiling.Allow),
		AllowAll: policy.AllowAll || s.opts.Ceiling.AllowAll,
		Groups:   policy.Groups,
	}
	_, err = egress.Policy{Allow: allow, AllowAll: allowsAll}.Under(most)
	if errors.Is(err, egress.ErrInvalid) {
		return egress.Policy{}, err
	}
	if err != nil {
		return egress.Policy{}, statusError(http.StatusForbidden, "this server does not allow %v", err)
	}
	if deniesAll || !onByDefault(n.AllowInternetAccess) {
		policy.Allow = nil
		policy.AllowAll = false
	}
	policy.Allow = slices.Concat(policy.Allow, allow)
	policy.Deny = slices.Concat(policy.Deny, deny)
	policy.AllowAll = policy.AllowAll || allowsAll
	return policy, nil
}

// granted returns a sandbox's network as its client is told of it: with no access to the internet, unless it has that.
func (s *Server) granted(r *record) network {
	n := r.Network
	if n.AllowInternetAccess == nil || !*n.AllowInternetAccess {
		return n
	}
	n.AllowInternetAccess = new(false)
	if t := s.templates[r.Template]; t != nil {
		policy, _ := s.policyOf(t, r.Network) // a policy that is refused allows nothing
		n.AllowInternetAccess = new(policy.AllowAll)
	}
	return n
}

// withAllowedHostsOnly returns n without the hosts that a client can no longer ask for.
func (s *Server) withAllowedHostsOnly(t *template, n network) network {
	n.AllowOut = slices.DeleteFunc(slices.Clone(n.AllowOut), func(host string) bool {
		_, err := s.policyOf(t, network{AllowOut: []string{host}})
		return err != nil
	})
	return n
}

// setNetwork serves PUT /sandboxes/{id}/network.
func (s *Server) setNetwork(r *http.Request, e *entry) (reply, error) {
	var req struct {
		egressRequest
		AllowInternetAccess *bool `json:"allow_internet_access"`
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	return noContent, e.whileRunning(r.Context(), func(inst *instance) error {
		had := e.record.Load()
		whole := networkRequest{egressRequest: req.egressRequest, MaskRequestHost: had.Network.MaskRequestHost}
		next, err := whole.toNetwork(req.AllowInternetAccess, had.Network.AllowPublicTraffic)
		if err != nil {
			return err
		}
		policy, err := s.policyOf(s.templates[had.Template], next)
		if err != nil {
			return err
		}
		if err := inst.SetEgress(r.Context(), policy); err != nil {
			return err
		}
		return e.updateLocked(func(r *record) { r.Network = next })
	})
}

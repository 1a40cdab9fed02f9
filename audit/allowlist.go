package audit

import (
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

// maxHosts is the most rules that a policy may have.
const maxHosts = 10_000

// A Proposal lists the hosts that a run used, as a starting point for an egress policy.
// Each rule is HOST:PORT. The guest chose the hosts, so review them before using them.
type Proposal struct {
	// Trusted is as in a [Report].
	Trusted bool     `json:"trusted"`
	Allow   []string `json:"allow"`
	// Secrets has the rules for the hosts that each secret was sent to, by the secret's name.
	Secrets map[string][]string `json:"secrets,omitempty"`
	// Denied lists the hosts that the run tried and was refused. They are not proposed.
	Denied []string `json:"denied,omitempty"`
}

// hostName and secretName keep a wildcard, a path or a group from getting into a rule.
var (
	hostName   = regexp.MustCompile(`^[a-z0-9_-]+(\.[a-z0-9_-]+)*$`)
	secretName = regexp.MustCompile(`^[A-Za-z_]\w*$`)
)

// Allowlist verifies a bundle and proposes a policy from it.
func Allowlist(bundle io.Reader, trust Trust) (Proposal, error) {
	isAllowed := map[string]bool{} // by rule, for every host that was tried
	isPrivate := map[string]bool{}
	isBroker := map[string]bool{} // by name; a broker's credential must not be proposed for a header
	uses := map[[2]string]bool{}  // the name of a secret, and a rule
	report, err := Read(bundle, trust, func(r Record) error {
		for _, binding := range r.Rules.Secrets {
			if name, url, _ := strings.Cut(binding, "@"); strings.Contains(url, "://") && len(isBroker) < maxHosts {
				isBroker[name] = true
			}
		}
		if len(r.Host) > 253 || !hostName.MatchString(r.Host) || r.Port < 1 || r.Port > 65535 {
			return nil
		}
		rule := fmt.Sprintf("%s:%d", r.Host, r.Port)
		if r.Kind == Connection {
			isAllowed[rule] = isAllowed[rule] || r.Verdict == Allowed
		}
		if r.Reason == "not-public" && isAllowed[rule] { // the gateway finds a private address only after the decision
			isPrivate[rule] = true
		}
		for _, name := range r.Secrets {
			isUsed := r.Kind == Secret && r.Verdict == Allowed && !isBroker[name]
			if isUsed && len(name) <= maxText && secretName.MatchString(name) {
				uses[[2]string{name, rule}] = true
			}
		}
		if len(isAllowed)+len(uses) > maxHosts {
			return fmt.Errorf("%w: the run tried more than %d hosts, which no policy can list",
				provider.ErrLimit, maxHosts)
		}
		return nil
	})
	if err != nil {
		return Proposal{}, err
	}
	p := Proposal{Trusted: report.Trusted, Allow: []string{}, Secrets: map[string][]string{}}
	for _, rule := range slices.Sorted(maps.Keys(isAllowed)) {
		if isAllowed[rule] && !isPrivate[rule] {
			p.Allow = append(p.Allow, rule)
		} else {
			p.Denied = append(p.Denied, rule)
		}
	}
	compareUses := func(a, b [2]string) int { return slices.Compare(a[:], b[:]) }
	for _, use := range slices.SortedFunc(maps.Keys(uses), compareUses) {
		p.Secrets[use[0]] = append(p.Secrets[use[0]], use[1])
	}
	return p, nil
}

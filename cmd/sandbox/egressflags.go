package main

import (
	"crypto/x509"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/text/decode"
)

// egressFlags add to the egress policy of the spec file, if there is one.
type egressFlags struct {
	credentialFlags
	allow, deny, routes, links []string
	allowAll                   bool
	upstreamCA                 string
	maxTokens                  int64
}

func (f *egressFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.allow, "allow", nil, "let the guest reach `HOST[:PORT]`, or *.DOMAIN")
	flags.BoolVar(&f.allowAll, "allow-all", false, "let the guest reach every public host")
	flags.StringArrayVar(&f.deny, "deny", nil, "refuse `HOST[:PORT]` whatever else allows it")
	f.credentialFlags.register(flags)
	flags.StringArrayVar(&f.routes, "route", nil, "send `HOST[:PORT]=ADDR:PORT`; it allows nothing by itself")
	flags.StringArrayVar(&f.links, "link", nil, "let the guest reach the sandbox `NAME[:ALIAS][:PORT,...]`")
	flags.StringVar(&f.upstreamCA, "upstream-ca", "", "verify routed hosts with the certificates in `FILE`")
	flags.Int64Var(&f.maxTokens, "max-tokens", 0, "refuse model calls on inspected hosts once they have cost `N` tokens")
}

// addTo adds what the flags give to policy.
func (f *egressFlags) addTo(policy *egress.Policy, flags *pflag.FlagSet) error {
	policy.Allow = append(policy.Allow, f.allow...)
	policy.Deny = append(policy.Deny, f.deny...)
	overrideIfGiven(flags, "allow-all", &policy.AllowAll, f.allowAll)
	overrideIfGiven(flags, "max-tokens", &policy.MaxTokens, f.maxTokens)
	if err := f.credentialFlags.addTo(policy); err != nil {
		return err
	}
	for _, entry := range f.routes {
		host, address, ok := strings.Cut(entry, "=")
		if !ok {
			return fmt.Errorf("--route %s: use HOST[:PORT]=ADDR:PORT", entry)
		}
		policy.Routes = append(policy.Routes, egress.Route{Host: host, Address: address})
	}
	for _, entry := range f.links {
		link, err := parseLink(entry)
		if err != nil {
			return err
		}
		policy.Links = append(policy.Links, link)
	}
	if f.upstreamCA == "" {
		return nil
	}
	bundle, err := os.ReadFile(f.upstreamCA)
	if err != nil {
		return err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM([]byte(decode.Text(bundle))) {
		return fmt.Errorf("--upstream-ca %s: the file holds no certificate in PEM", f.upstreamCA)
	}
	for i := range policy.Routes {
		policy.Routes[i].RootCAs = roots
		policy.Routes[i].Inspect = true // or else the guest would meet a certificate that it does not trust
	}
	return nil
}

var linkFlag = regexp.MustCompile(`^([^:]+)(?::([^:]*[^:\d,][^:]*))?(?::(\d+(?:,\d+)*))?$`)

func parseLink(entry string) (egress.Link, error) {
	parts := linkFlag.FindStringSubmatch(entry)
	if parts == nil {
		return egress.Link{}, fmt.Errorf("--link %s: use NAME[:ALIAS][:PORT,...]", entry)
	}
	link := egress.Link{Name: parts[1], Alias: parts[2]}
	for text := range strings.FieldsFuncSeq(parts[3], func(r rune) bool { return r == ',' }) {
		port, _ := strconv.Atoi(text) // the policy refuses one that is too large
		link.Ports = append(link.Ports, port)
	}
	return link, nil
}

const maxDenialsShown = 20

// ruleToAllow returns the value of --allow that a denial calls for, or nothing if no rule would help. The guest chose
// the host, so only a plain name is ever proposed.
func ruleToAllow(denial egress.Event) string {
	isUnlisted := denial.Reason == egress.NoPolicy || denial.Reason == egress.NotAllowed
	if !isUnlisted || !plainName.MatchString(denial.Host) {
		return ""
	}
	if slices.Contains([]int{0, 80, 443}, denial.Port) {
		return denial.Host
	}
	return fmt.Sprintf("%s:%d", denial.Host, denial.Port)
}

var plainName = regexp.MustCompile(`^([a-z0-9][a-z0-9_-]*\.)*[a-z][a-z0-9-]*$`)

// showDenials returns a listener that says once why each host was refused, since a guest's tools often do not.
func showDenials() func(egress.Event) {
	var mu sync.Mutex // guards shown
	shown := map[string]bool{}
	return func(e egress.Event) {
		if e.Kind != egress.Denied {
			return
		}
		message := (&egress.Denial{Host: e.Host, Port: e.Port, Reason: e.Reason, Detail: e.Detail}).Error()
		if rule := ruleToAllow(e); rule != "" {
			message += "; allow it with --allow " + rule
		}
		mu.Lock()
		defer mu.Unlock()
		if !shown[message] && len(shown) < maxDenialsShown {
			shown[message] = true
			tell("%s", forUser(message))
		}
	}
}

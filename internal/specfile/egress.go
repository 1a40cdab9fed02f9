package specfile

import (
	"fmt"

	"github.com/sandbox/sandbox/egress"
)

// Egress is an [egress.Policy] as it is written in a file.
type Egress struct {
	Allow          []string            `yaml:"allow"`
	Deny           []string            `yaml:"deny"`
	Groups         map[string][]string `yaml:"groups"`
	AllowAll       bool                `yaml:"allowAll"`
	Routes         []Route             `yaml:"routes"`
	Secrets        []Secret            `yaml:"secrets"`
	Brokers        []Broker            `yaml:"brokers"`
	Links          []Link              `yaml:"links"`
	InspectAll     bool                `yaml:"inspectAll"`
	Strict         bool                `yaml:"strict"`
	MaxConnections Count               `yaml:"maxConnections"`
	MaxBytes       Size                `yaml:"maxBytes"`
	MaxTokens      Count               `yaml:"maxTokens"`
}

// Route is an [egress.Route] to an address.
type Route struct {
	Host    string `yaml:"host"`
	Address string `yaml:"address"`
}

// Link is an [egress.Link].
type Link struct {
	Name  string `yaml:"name"`
	Alias string `yaml:"alias"`
	Ports []int  `yaml:"ports"`
}

// A Secret is an [egress.Secret] as it is written in a file, which says where the value is and never holds it.
type Secret struct {
	Name     string   `yaml:"name"`
	For      []string `yaml:"for"`
	Headers  []string `yaml:"headers"`
	Query    []string `yaml:"query"`
	FromEnv  string   `yaml:"fromEnv"`
	FromFile string   `yaml:"fromFile"`
}

// In converts the policy of a file that is in dir, and checks the result.
func (e Egress) In(dir string) (egress.Policy, error) {
	policy := egress.Policy{
		Allow: e.Allow, Deny: e.Deny, Groups: e.Groups, AllowAll: e.AllowAll, InspectAll: e.InspectAll, Strict: e.Strict,
		MaxConnections: int(e.MaxConnections), MaxBytes: max(0, int64(e.MaxBytes)), MaxTokens: max(0, int64(e.MaxTokens)),
	}
	for _, r := range e.Routes {
		policy.Routes = append(policy.Routes, egress.Route{Host: r.Host, Address: r.Address})
	}
	for _, s := range e.Secrets {
		source, err := sourceIn(dir, s.FromEnv, s.FromFile)
		if err != nil {
			return policy, fmt.Errorf("secret %q: %w", s.Name, err)
		}
		secret := egress.Secret{Name: s.Name, For: s.For, Headers: s.Headers, Query: s.Query, Source: source}
		policy.Secrets = append(policy.Secrets, secret)
	}
	for _, l := range e.Links {
		policy.Links = append(policy.Links, egress.Link(l))
	}
	for _, b := range e.Brokers {
		broker, err := b.in(dir)
		if err != nil {
			return policy, err
		}
		policy.Brokers = append(policy.Brokers, broker)
	}
	return policy, policy.Check()
}

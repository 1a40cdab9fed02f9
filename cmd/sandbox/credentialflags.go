package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/google/shlex"
	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/egress/awsbroker"
	"github.com/sandbox/sandbox/internal/specfile"
)

// credentialFlags add secrets and brokers to a policy. Their errors do not quote a flag's value, since the user may
// have typed a credential there by mistake.
type credentialFlags struct {
	secrets, brokers, commands []string
}

func (f *credentialFlags) register(flags *pflag.FlagSet) {
	flags.StringArrayVar(&f.secrets, "secret", nil,
		"as `ENV@HOST[:PORT][=HEADER]`, add that variable's value to requests, outside the guest")
	flags.StringArrayVar(&f.brokers, "broker", nil,
		"as `ENV@URL`, log in for the guest to a postgres://, ssh:// or aws:// host")
	flags.StringArrayVar(&f.commands, "secret-command", nil,
		"as `ENV=COMMAND`, take the value of ENV from a command on the host, again when it expires")
}

func (f *credentialFlags) addTo(policy *egress.Policy) error {
	sources := sources{}
	for _, entry := range f.commands {
		name, command, _ := strings.Cut(entry, "=")
		args, err := shlex.Split(command)
		if err != nil || len(args) == 0 {
			return errors.New("--secret-command: use ENV='COMMAND ARG...'")
		}
		isUser := func(flag string) bool { return strings.HasPrefix(flag, name+"@") }
		if !slices.ContainsFunc(slices.Concat(f.secrets, f.brokers), isUser) {
			return errors.New("--secret-command: no --secret or --broker names its variable")
		}
		sources[name] = egress.Command(args...)
	}
	for _, entry := range f.secrets {
		if err := addSecret(policy, entry, sources); err != nil {
			return err
		}
	}
	for _, entry := range f.brokers {
		if err := addBroker(policy, entry, sources); err != nil {
			return err
		}
	}
	return nil
}

// sources has the commands of --secret-command, by their variables.
type sources map[string]egress.Source

// of returns nil if the variable has no command and is not exported.
func (s sources) of(name string) egress.Source {
	if _, isSet := os.LookupEnv(name); isSet && s[name] == nil {
		return egress.Env(name)
	}
	return s[name]
}

// addSecret adds one --secret to policy.
func addSecret(policy *egress.Policy, entry string, from sources) error {
	name, binding, ok := strings.Cut(entry, "@")
	secret := egress.Secret{Name: name, Source: from.of(name)}
	if !ok || secret.Source == nil {
		return errors.New("--secret: use ENV@HOST[:PORT][=HEADER], where ENV is the name of an exported variable")
	}
	host, place, hasPlace := strings.Cut(binding, "=")
	if parameter, isInQuery := strings.CutPrefix(place, "?"); isInQuery {
		secret.Query = []string{parameter}
	} else if hasPlace {
		secret.Headers = []string{place}
	}
	i := slices.IndexFunc(policy.Secrets, func(s egress.Secret) bool { return s.Name == name })
	if i < 0 {
		i = len(policy.Secrets)
		policy.Secrets = append(policy.Secrets, secret)
	}
	had := &policy.Secrets[i]
	if !slices.EqualFunc(had.Headers, secret.Headers, strings.EqualFold) || !slices.Equal(had.Query, secret.Query) {
		return fmt.Errorf("--secret %s: give it the same header for each host", name)
	}
	had.For = append(had.For, host)
	return nil
}

// addBroker adds one --broker to policy. For AWS the variable only names the broker.
func addBroker(policy *egress.Policy, entry string, from sources) error {
	name, url, _ := strings.Cut(entry, "@")
	protocol, err := specfile.ParseProtocol(url)
	if err != nil {
		return fmt.Errorf("--broker: use ENV@URL; %w", err)
	}
	broker := egress.Broker{Name: name, Protocol: protocol}
	if _, isAWS := protocol.(awsbroker.Account); !isAWS {
		if broker.Source = from.of(name); broker.Source == nil {
			return errors.New("--broker: use ENV@URL, where ENV is the name of an exported variable")
		}
	} else if from[name] != nil {
		return errors.New("--secret-command: for AWS, give the profile a credential_process instead")
	}
	policy.Brokers = append(policy.Brokers, broker)
	return nil
}

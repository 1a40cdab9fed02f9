package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/egress/awsbroker"
	"github.com/sandbox/sandbox/egress/pgbroker"
	"github.com/sandbox/sandbox/egress/sshbroker"
)

// logins are the URLs of brokers, and a script that uses them. Any may be empty.
type logins struct{ postgres, ssh, aws, script string }

// addTo allows and brokers each login. It returns the credentials by name, to search for.
func (l logins) addTo(policy *egress.Policy) (credentials map[string]string, _ error) {
	credentials = map[string]string{}
	add := func(url, variable string, protocol egress.Protocol, parseErr error) error {
		if url == "" {
			return nil
		}
		binding, err := protocol.Bind()
		if credentials[variable] = os.Getenv(variable); credentials[variable] == "" {
			err = fmt.Errorf("%s is not set", variable)
		}
		policy.Allow = append(policy.Allow, binding.Host)
		broker := egress.Broker{Name: variable, Source: egress.Env(variable), Protocol: protocol}
		policy.Brokers = append(policy.Brokers, broker)
		return errors.Join(parseErr, err)
	}
	database, databaseErr := pgbroker.Parse(l.postgres)
	git, gitErr := sshbroker.Parse(l.ssh)
	account, accountErr := awsbroker.Parse(l.aws)
	return credentials, errors.Join(
		add(l.postgres, "PGPASSWORD", database, databaseErr),
		add(l.ssh, "SSH_KEY", git, gitErr),
		add(l.aws, "AWS_SECRET_ACCESS_KEY", account, accountErr),
	)
}

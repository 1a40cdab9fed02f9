package specfile

import (
	"errors"
	"fmt"
	"strings"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/egress/awsbroker"
	"github.com/sandbox/sandbox/egress/pgbroker"
	"github.com/sandbox/sandbox/egress/sshbroker"
)

// A Broker is an [egress.Broker] as it is written in a file.
type Broker struct {
	Name     string `yaml:"name"`
	URL      string `yaml:"url"`
	FromEnv  string `yaml:"fromEnv"`
	FromFile string `yaml:"fromFile"`
}

// in converts a broker of a file that is in dir.
func (b Broker) in(dir string) (egress.Broker, error) {
	protocol, urlErr := ParseProtocol(b.URL)
	source, err := sourceIn(dir, b.FromEnv, b.FromFile)
	if _, isAWS := protocol.(awsbroker.Account); isAWS && source != nil {
		err = errors.New("AWS credentials come from the host's usual chain; leave out fromEnv and fromFile")
	}
	if login, isSSH := protocol.(sshbroker.Login); isSSH {
		for i, file := range login.KnownHosts {
			login.KnownHosts[i] = pathIn(dir, file)
		}
	}
	if err := errors.Join(urlErr, err); err != nil {
		return egress.Broker{}, fmt.Errorf("broker %q: %w", b.Name, err)
	}
	return egress.Broker{Name: b.Name, Source: source, Protocol: protocol}, nil
}

// ParseProtocol reads the URL of one of the built-in brokers. Its errors do not quote the URL.
func ParseProtocol(url string) (egress.Protocol, error) {
	switch scheme, _, _ := strings.Cut(url, "://"); scheme {
	case "postgres", "postgresql":
		return pgbroker.Parse(url)
	case "ssh":
		return sshbroker.Parse(url)
	case "aws":
		return awsbroker.Parse(url)
	}
	return nil, errors.New("write postgres://USER@HOST[:PORT]/DATABASE, ssh://USER@HOST[:PORT] or aws://HOST")
}

// sourceIn returns the source that a file in dir names, or nil if it names none.
func sourceIn(dir, fromEnv, fromFile string) (egress.Source, error) {
	switch {
	case fromEnv != "" && fromFile != "":
		return nil, errors.New("it has both fromEnv and fromFile")
	case fromEnv != "":
		return egress.Env(fromEnv), nil
	case fromFile != "":
		return egress.File(pathIn(dir, fromFile)), nil
	}
	return nil, nil
}

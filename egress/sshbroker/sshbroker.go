// Package sshbroker lets a guest use git over SSH without giving it a key. The gateway answers as the server, checks
// each command, and runs it on the real server, whose host key must be among the host's known hosts.
package sshbroker

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/egress"
)

const defaultPort = 22

// A Login is an [egress.Protocol] for one user of one server. By default the guest may fetch from and push to any
// repository that the user may, and do nothing else.
//
// The broker's source gives a private key without a passphrase, or the path of such a key or of an agent's socket. With
// no source, the broker uses the agent at the host's SSH_AUTH_SOCK.
type Login struct {
	Host string
	// Port is 22 if it is zero.
	Port int
	User string

	// Repositories, if set, has the only paths that git may name, each exact or ending in "/*". A leading slash and a
	// final ".git" do not count.
	Repositories []string
	// FetchOnly refuses a push.
	FetchOnly bool
	// Shell allows shells, subsystems and any command, so it cannot go with Repositories or FetchOnly.
	Shell bool
	// Forward allows connections from the server to any address, as ssh -L and -J make.
	Forward bool

	// KnownHosts names files in OpenSSH's format. The default is the user's and the system's.
	KnownHosts []string
}

var errURL = errors.New("write ssh://USER@HOST[:PORT][/REPOSITORY], " +
	"and after a ? any of repo=PATH, fetch-only, shell, forward and known-hosts=FILE")

// Parse reads ssh://USER@HOST[:PORT][/REPOSITORY]. Its query may have repo=PATH, fetch-only, shell, forward and
// known-hosts=FILE.
func Parse(text string) (Login, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "ssh" || u.Fragment != "" {
		return Login{}, errURL
	}
	port, portErr := strconv.Atoi(cmp.Or(u.Port(), "0"))
	query, queryErr := url.ParseQuery(u.RawQuery)
	if _, hasPassword := u.User.Password(); portErr != nil || queryErr != nil || hasPassword {
		return Login{}, errURL
	}
	l := Login{
		Host: u.Hostname(), Port: port, User: u.User.Username(),
		Repositories: query["repo"], KnownHosts: query["known-hosts"],
	}
	if strings.Trim(u.Path, "/") != "" {
		l.Repositories = append(l.Repositories, u.Path)
	}
	for name, values := range query {
		if flag := l.flags()[name]; flag != nil && slices.Equal(values, []string{""}) {
			*flag = true
		} else if name != "repo" && name != "known-hosts" {
			return Login{}, errURL
		}
	}
	_, err = l.Bind()
	return l, err
}

func (l *Login) flags() map[string]*bool {
	return map[string]*bool{"fetch-only": &l.FetchOnly, "shell": &l.Shell, "forward": &l.Forward}
}

// Bind implements [egress.Protocol].
func (l Login) Bind() (egress.Binding, error) {
	switch {
	case l.Host == "" || l.User == "":
		return egress.Binding{}, errURL
	case l.Shell && (l.FetchOnly || len(l.Repositories) > 0):
		return egress.Binding{}, errors.New("a shell cannot be narrowed to repositories or to fetching")
	}
	var options []string
	for _, pattern := range l.Repositories {
		if !isPlainPath(strings.TrimSuffix(pattern, "/*")) {
			return egress.Binding{}, fmt.Errorf(`%.200q is not a repository's path, or one that ends in "/*"`, pattern)
		}
		options = append(options, "repo="+repositoryOf(pattern))
	}
	for _, file := range l.KnownHosts {
		options = append(options, "known-hosts="+url.QueryEscape(file))
	}
	for name, isSet := range l.flags() {
		if *isSet {
			options = append(options, name)
		}
	}
	slices.Sort(options)
	host := fmt.Sprintf("%s:%d", strings.ToLower(l.Host), cmp.Or(l.Port, defaultPort))
	u := url.URL{Scheme: "ssh", User: url.User(l.User), Host: host, RawQuery: strings.Join(options, "&")}
	return egress.Binding{URL: u.String(), Host: host, Conn: egress.ConnHandlerFunc(serve), Env: gitEnv}, nil
}

func loginOf(b egress.Broker) Login {
	if l, ok := b.Protocol.(*Login); ok {
		return *l
	}
	l, _ := b.Protocol.(Login) // any other matches no user
	return l
}

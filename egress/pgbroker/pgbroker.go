// Package pgbroker logs a guest in to PostgreSQL without giving it the password. The guest's client connects as it
// would anywhere, with any password or none. The host logs in over verified TLS, with SCRAM, and then passes the
// session on.
package pgbroker

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/sandbox/sandbox/egress"
)

const defaultPort = 5432

// A Login is an [egress.Protocol] for one user and one database. The broker's source gives the password, and the guest
// finds a placeholder in the variable of the broker's name.
type Login struct {
	Host string
	// Port is 5432 if it is zero.
	Port           int
	User, Database string
}

var errURL = errors.New("write postgres://USER@HOST[:PORT]/DATABASE, with no password or parameters")

// Parse reads postgres://USER@HOST[:PORT]/DATABASE. Its errors do not quote text, which may hold a password by mistake.
func Parse(text string) (Login, error) {
	u, err := url.Parse(text)
	if err != nil || u.Scheme != "postgres" && u.Scheme != "postgresql" || u.RawQuery+u.Fragment != "" {
		return Login{}, errURL
	}
	port, err := strconv.Atoi(cmp.Or(u.Port(), "0"))
	if _, hasPassword := u.User.Password(); err != nil || hasPassword {
		return Login{}, errURL
	}
	l := Login{Host: u.Hostname(), Port: port, User: u.User.Username(), Database: strings.TrimPrefix(u.Path, "/")}
	_, err = l.Bind()
	return l, err
}

// Bind implements [egress.Protocol].
func (l Login) Bind() (egress.Binding, error) {
	if l.Host == "" || l.User == "" || l.Database == "" || strings.Contains(l.User+l.Database, "\x00") {
		return egress.Binding{}, errURL
	}
	host := fmt.Sprintf("%s:%d", strings.ToLower(l.Host), cmp.Or(l.Port, defaultPort))
	u := url.URL{Scheme: "postgres", User: url.User(l.User), Host: host, Path: "/" + l.Database}
	return egress.Binding{
		URL: u.String(), Host: host, NeedsSource: true, Conn: egress.ConnHandlerFunc(serve),
		Env: func(id *egress.Identity, name string) map[string]string {
			return map[string]string{name: id.Placeholder(name)}
		},
	}, nil
}

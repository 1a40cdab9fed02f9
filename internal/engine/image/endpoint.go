//go:build linux

package image

import (
	"context"
	"net"
	"net/http"
	"sync/atomic"

	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	"github.com/distribution/reference"
)

// An endpoint is containerd's client for one repository, with the user's logins and this package's transport.
type endpoint struct {
	remotes.Resolver
	name reference.Named
	// loginErr is set if a login was asked for, and a file or a helper that might have had one failed.
	loginErr atomic.Pointer[error]
	// failure is set once a mirror has failed.
	failure atomic.Pointer[error]
}

// newEndpoint returns the endpoint for the repository of name.
func newEndpoint(ctx context.Context, name reference.Named) *endpoint {
	e := &endpoint{name: name}
	network := docker.DefaultHTTPTransport(nil)
	network.DisableKeepAlives = true // nothing would close an idle connection
	network.DialContext = (&net.Dialer{Timeout: idleTimeout, Control: limitUnsentBytes}).DialContext
	checked := &transport{next: network, onLoopback: docker.IsLocalhost(reference.Domain(name))}
	client := &http.Client{Transport: checked}
	authorizer := docker.NewDockerAuthorizer(docker.WithAuthClient(client),
		docker.WithAuthCreds(func(asking string) (string, string, error) {
			found := e.loginFor(ctx, asking)
			return found.user, found.secret, nil
		}))
	if checked.onLoopback { // like Docker, allow a registry on this machine to speak plain HTTP
		client = &http.Client{Transport: docker.NewHTTPFallback(checked)}
	}
	hosts := docker.ConfigureDefaultRegistries(
		docker.WithClient(client), docker.WithAuthorizer(closingAuthorizer{authorizer}))
	e.Resolver = docker.NewResolver(docker.ResolverOptions{Hosts: hosts})
	return e
}

// loginFor returns the login for a host that asks for one.
func (e *endpoint) loginFor(ctx context.Context, asking string) login {
	// Otherwise a redirect could pass another registry's private image off as this one's.
	if own, _ := docker.DefaultHost(reference.Domain(e.name)); asking != own {
		return login{}
	}
	found, err := findLogin(ctx, asking, e.name)
	if err != nil {
		e.loginErr.Store(&err)
	}
	return found
}

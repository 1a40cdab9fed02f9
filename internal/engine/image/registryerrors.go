//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/containerd/containerd/v2/core/remotes/docker"
	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// explain turns a failure of a pull into an error for the user. It adds what went wrong with logins and mirrors.
func (r *registry) explain(ctx context.Context, err error) error {
	if hostErr := r.cache.hostError(ctx, err); hostErr != nil {
		return hostErr
	}
	if _, isConfigured := errors.AsType[mirrorsError](err); isConfigured {
		return err
	}
	endpoints, _ := r.endpoints() // that would have been a mirrorsError
	err = explainAnswer(reference.Domain(endpoints[len(endpoints)-1].name), err)
	for _, e := range endpoints {
		if loginErr := e.loginErr.Load(); loginErr != nil {
			err = fmt.Errorf("%w; no login was sent, because of %s", err, printable.Line((*loginErr).Error()))
		}
		if failure := e.failure.Load(); failure != nil {
			said := printable.Line(withoutURL(*failure).Error())
			err = fmt.Errorf("%w; the mirror %s failed too: %s", err, reference.Domain(e.name), said)
		}
	}
	return err
}

// explainAnswer says what the registry at host did, with a remedy.
func explainAnswer(host string, err error) error {
	status, _ := errors.AsType[remoteerrors.ErrUnexpectedStatus](err)
	answered, isStatusError := errors.AsType[*statusError](err)
	switch {
	case errdefs.IsNotFound(err) && strings.Contains(err.Error(), "byte manifest"): // containerd's only sign of that
		return documentTooLarge("the image's manifest")
	case errdefs.IsNotFound(err):
		return fmt.Errorf("%w in %s; check its name and tag", provider.ErrImageNotFound, host)
	case errors.Is(err, docker.ErrInvalidAuthorization),
		status.StatusCode == http.StatusUnauthorized, status.StatusCode == http.StatusForbidden:
		return fmt.Errorf("%w, or %s denied access to it%s; check its name, or run `docker login %[2]s`",
			provider.ErrImageNotFound, host, reasons(err))
	case isStatusError && answered.status == http.StatusTooManyRequests:
		return fmt.Errorf("pull from %s: the rate limit was reached: %w; "+
			"try later, run `docker login %[1]s`, or name a mirror in "+mirrorsVariable,
			host, answered)
	case isStatusError, status.StatusCode != 0:
		return fmt.Errorf("pull from %s: %w; try later, or use a local image", host, withoutURL(err))
	case errors.Is(err, errPlainHTTP):
		return fmt.Errorf("pull from %s: %w; have the registry name only https addresses", host, withoutURL(err))
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("pull from %s: a download kept breaking off, or falling silent for %v; try later",
			host, idleTimeout)
	default:
		return fmt.Errorf("pull from %s: %w; check that it can be reached, or use a local image", host, withoutURL(err))
	}
}

// reasons returns what the registry said of its refusal, in brackets, if anything.
func reasons(err error) string {
	if said, ok := errors.AsType[docker.Errors](err); ok {
		return " (" + printable.Line(said.Error()) + ")"
	}
	return ""
}

// withoutURL keeps only the host of an address in err. After a redirect, the rest may be a credential.
func withoutURL(err error) error {
	hostIn := func(address string) string {
		if u, err := url.Parse(address); err == nil {
			return u.Host
		}
		return ""
	}
	if answered, ok := errors.AsType[*statusError](err); ok {
		return answered
	}
	if status, ok := errors.AsType[remoteerrors.ErrUnexpectedStatus](err); ok {
		return fmt.Errorf("%w%s", &statusError{host: hostIn(status.RequestURL), status: status.StatusCode}, reasons(err))
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("%.255q: %w", hostIn(failed.URL), failed.Err)
	}
	return err
}

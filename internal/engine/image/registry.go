//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// errStaleTag says that the registry no longer has what a tag is remembered to mean.
var errStaleTag = errors.New("the tag has moved")

type registry struct {
	cache    library
	blobs    source
	name     reference.Named
	resolver func() remotes.Resolver
	recalled bool
}

func (c library) openRegistry(ctx context.Context, text string) (src source, root ocispec.Descriptor, err error) {
	r := &registry{cache: c}
	if r.name, err = reference.ParseDockerRef(text); err != nil {
		return src, root, err
	}
	r.blobs = c.sourceFor(reference.Domain(r.name))
	r.resolver = sync.OnceValue(func() remotes.Resolver { return newResolver(ctx, reference.Domain(r.name)) })

	src = r.blobs
	src.fetch = r.fetch
	key := "registry " + r.name.String()
	root, known, err := c.recall(ctx, key)
	if r.recalled = known && !c.pull; r.recalled || err != nil {
		return src, root, err
	}
	if _, root, err = r.resolver().Resolve(ctx, r.name.String()); err != nil {
		return src, root, r.explain(ctx, err)
	}
	src.commit = func() error { return c.remember(key, root) }
	return src, root, nil
}

func newResolver(ctx context.Context, host string) remotes.Resolver {
	network := docker.DefaultHTTPTransport(nil)
	network.DisableKeepAlives = true // nothing would close an idle connection
	network.DialContext = (&net.Dialer{Timeout: maxSilence, Control: keepLittleUnsent}).DialContext
	careful := &transport{next: network, onLoopback: docker.IsLocalhost(host)}
	client := &http.Client{Transport: careful}
	authorizer := docker.NewDockerAuthorizer(docker.WithAuthClient(client),
		docker.WithAuthCreds(func(asking string) (string, string, error) {
			// Otherwise a redirect could pass another registry's private image off as this one's.
			if own, _ := docker.DefaultHost(host); asking != own {
				return "", "", nil
			}
			return credentials(ctx, asking)
		}))
	if careful.onLoopback { // like Docker, allow a registry on this machine to speak plain HTTP
		client = &http.Client{Transport: docker.NewHTTPFallback(careful)}
	}
	return docker.NewResolver(docker.ResolverOptions{Hosts: docker.ConfigureDefaultRegistries(docker.WithClient(client), docker.WithAuthorizer(closingAuthorizer{authorizer}))})
}

func (r *registry) explain(ctx context.Context, err error) error {
	if fault := r.cache.hostFault(ctx, err); fault != nil {
		return fault
	}
	status, _ := errors.AsType[remoteerrors.ErrUnexpectedStatus](err)
	refused, isRefusal := errors.AsType[*refusal](err)
	switch host := reference.Domain(r.name); {
	case errdefs.IsNotFound(err) && strings.Contains(err.Error(), "byte manifest"): // containerd has no other sign of it
		return documentTooLarge("its manifest")
	case errdefs.IsNotFound(err):
		return fmt.Errorf("%w in %s; check its name and tag", provider.ErrImageNotFound, host)
	case errors.Is(err, docker.ErrInvalidAuthorization), status.StatusCode == http.StatusUnauthorized, status.StatusCode == http.StatusForbidden:
		return fmt.Errorf("%w, or %s denied access to it%s; check its name, or run `docker login %[2]s`", provider.ErrImageNotFound, host, reasons(err))
	case isRefusal && refused.status == http.StatusTooManyRequests:
		return fmt.Errorf("pull from %s: its rate limit was reached: %w; try later, or run `docker login %[1]s`", host, refused)
	case isRefusal, status.StatusCode != 0:
		return fmt.Errorf("pull from %s: %w; try later, or use a local image", host, withoutURL(err))
	case errors.Is(err, errPlainHTTP):
		return fmt.Errorf("pull from %s: %w; have it name only https addresses", host, withoutURL(err))
	case errors.Is(err, io.ErrUnexpectedEOF):
		return fmt.Errorf("pull from %s: a download kept breaking off, or falling silent for %v; try later", host, maxSilence)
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
	if refused, ok := errors.AsType[*refusal](err); ok {
		return refused
	}
	if status, ok := errors.AsType[remoteerrors.ErrUnexpectedStatus](err); ok {
		return fmt.Errorf("%w%s", &refusal{host: hostIn(status.RequestURL), status: status.StatusCode}, reasons(err))
	}
	if failed, ok := errors.AsType[*url.Error](err); ok {
		return fmt.Errorf("%.255q: %w", hostIn(failed.URL), failed.Err)
	}
	return err
}

func (r *registry) has(desc ocispec.Descriptor) bool {
	_, err := os.Stat(r.blobs.path(desc.Digest))
	return err == nil
}

func (r *registry) fetch(ctx context.Context, desc ocispec.Descriptor) error {
	if err := cache.Hold(ctx, r.cache.dirs, r.blobs.path(desc.Digest)); err != nil || r.has(desc) {
		return err
	}
	if desc.Size <= 0 {
		return bad("blob %s claims %d bytes", desc.Digest, desc.Size)
	}
	isForeign := len(desc.URLs) > 0
	desc.URLs = nil // or an image could send the host to any address
	return r.cache.exclusively(ctx, "blob-"+desc.Digest.Encoded(), func() error {
		if r.has(desc) {
			return nil
		}
		err := draft.In(r.cache.dirs.Cache, func(drafts string) error {
			return r.download(ctx, desc, store{source: r.blobs, dirs: r.cache.dirs, drafts: drafts})
		})
		switch {
		case err == nil:
			return nil
		case errdefs.IsFailedPrecondition(err):
			return corrupt(desc)
		case errdefs.IsNotFound(err) && r.recalled:
			return errStaleTag
		case errdefs.IsNotFound(err) && isForeign:
			return bad("blob %s is kept outside the registry, from where nothing is fetched; push the image with all its layers", desc.Digest)
		case errdefs.IsNotFound(err):
			return bad("the registry has lost blob %s; push the image again", desc.Digest)
		default:
			return r.explain(ctx, err)
		}
	})
}

func (r *registry) download(ctx context.Context, desc ocispec.Descriptor, into store) error {
	fetcher, err := r.resolver().Fetcher(ctx, r.name.String())
	if err != nil {
		return err
	}
	body, err := fetcher.Fetch(ctx, desc)
	if err != nil {
		return err
	}
	defer body.Close()
	limited := io.LimitReader(body, desc.Size)
	if !images.IsLayerType(desc.MediaType) {
		return content.WriteBlob(ctx, into, desc.Digest.String(), limited, desc)
	}
	progress := r.cache.meter(ctx, limited, provider.Progress{Action: "download", Item: shortName(desc), Total: desc.Size})
	return progress.finish(content.WriteBlob(ctx, into, desc.Digest.String(), progress, desc))
}

func shortName(desc ocispec.Descriptor) string { return desc.Digest.Encoded()[:12] }

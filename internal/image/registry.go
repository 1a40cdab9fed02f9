//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/containerd/v2/core/remotes/docker"
	remoteerrors "github.com/containerd/containerd/v2/core/remotes/errors"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/cache"
	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/provider"
)

type registry struct {
	cache    library
	blobs    source
	name     reference.Named
	resolver func() remotes.Resolver
}

func (c library) openRegistry(ctx context.Context, text string, pull bool) (src source, root ocispec.Descriptor, err error) {
	r := &registry{cache: c}
	if r.name, err = reference.ParseDockerRef(text); err != nil {
		return src, root, err
	}
	r.blobs = c.sourceFor(reference.Domain(r.name))
	r.resolver = sync.OnceValue(func() remotes.Resolver { return newResolver(ctx) })

	src = r.blobs
	src.fetch = r.fetch
	key := "registry " + r.name.String()
	if root, known := c.recall(key); known && !pull {
		return src, root, nil
	}
	if _, root, err = r.resolver().Resolve(ctx, r.name.String()); err != nil {
		return src, root, r.explain(err)
	}
	src.commit = func() error { return c.remember(key, root) }
	return src, root, nil
}

func newResolver(ctx context.Context) remotes.Resolver {
	transport := docker.DefaultHTTPTransport(nil)
	transport.DisableKeepAlives = true // nothing would close an idle connection
	secure := &http.Client{Transport: transport}
	// Like Docker, allow a registry on this machine to speak plain HTTP.
	local := &http.Client{Transport: docker.NewHTTPFallback(transport)}
	authorizer := docker.NewDockerAuthorizer(docker.WithAuthClient(secure),
		docker.WithAuthCreds(func(host string) (string, string, error) { return credentials(ctx, host) }))

	return docker.NewResolver(docker.ResolverOptions{Hosts: func(host string) ([]docker.RegistryHost, error) {
		client := secure
		if isLocal, _ := docker.MatchLocalhost(host); isLocal {
			client = local
		}
		return docker.ConfigureDefaultRegistries(docker.WithClient(client), docker.WithAuthorizer(authorizer))(host)
	}})
}

func (r *registry) explain(err error) error {
	status, hasStatus := errors.AsType[remoteerrors.ErrUnexpectedStatus](err)
	switch host := reference.Domain(r.name); {
	case errdefs.IsNotFound(err):
		return fmt.Errorf("%w in %s; check its name and tag", provider.ErrImageNotFound, host)
	case errors.Is(err, docker.ErrInvalidAuthorization),
		hasStatus && (status.StatusCode == http.StatusUnauthorized || status.StatusCode == http.StatusForbidden):
		return fmt.Errorf("%w, or %s denied access to it; check its name, or run `docker login %[2]s`", provider.ErrImageNotFound, host)
	default:
		return fmt.Errorf("pull from %s: %w; check that it can be reached, or use a local image", host, err)
	}
}

func (r *registry) has(desc ocispec.Descriptor) bool {
	_, err := os.Stat(r.blobs.path(desc.Digest))
	return err == nil
}

func (r *registry) fetch(ctx context.Context, desc ocispec.Descriptor) error {
	if err := cache.Hold(ctx, r.cache.dirs, r.blobs.path(desc.Digest)); err != nil || r.has(desc) {
		return err
	}
	if desc.Size <= 0 || desc.Size > maxImageSize {
		return bad("blob %s claims %d bytes", desc.Digest, desc.Size)
	}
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
		case errdefs.IsNotFound(err):
			return bad("the registry has lost blob %s; push the image again", desc.Digest)
		default:
			return r.explain(err)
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

//go:build linux

package image

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/provider"
)

// errStaleTag says that the registry no longer has what a tag is remembered to mean.
var errStaleTag = errors.New("the tag has moved")

// A registry fetches the blobs of one image from the registry that its name points to.
type registry struct {
	cache imageCache
	// blobs is where the cache keeps what this registry has supplied.
	blobs source
	name  reference.Named
	// endpoints are the registry's mirrors, and last the registry itself. A cached image needs none.
	endpoints func() ([]*endpoint, error)
	// isTagCached says that the tag was resolved from the cache, and not by the registry.
	isTagCached bool
}

// openRegistry returns the source for the reference text, and the descriptor that its tag stands for. It asks the
// registry only if the tag is not cached, or c.pull is set.
func (c imageCache) openRegistry(ctx context.Context, text string) (src source, root ocispec.Descriptor, err error) {
	r := &registry{cache: c}
	if r.name, err = reference.ParseDockerRef(text); err != nil {
		return src, root, err
	}
	r.blobs = c.sourceFor(reference.Domain(r.name))
	r.endpoints = sync.OnceValues(func() ([]*endpoint, error) { return endpointsFor(ctx, r.name) })

	src = r.blobs
	src.fetch = r.fetch
	key := "registry " + r.name.String()
	root, known, err := c.lookUpRef(ctx, key)
	r.isTagCached = known && !c.pull
	if r.isTagCached || err != nil {
		return src, root, err
	}
	err = r.tryEach(func(e *endpoint) (err error) {
		_, root, err = e.Resolve(ctx, e.name.String())
		return err
	})
	if err != nil {
		return src, root, r.explain(ctx, err)
	}
	src.commit = func() error { return c.saveRef(key, root) }
	return src, root, nil
}

// tryEach calls try with each endpoint until one succeeds. It passes over a mirror that has failed before, and returns
// the registry's own error.
func (r *registry) tryEach(try func(*endpoint) error) error {
	endpoints, err := r.endpoints()
	if err != nil {
		return err
	}
	last := len(endpoints) - 1
	for _, mirror := range endpoints[:last] {
		if mirror.failure.Load() != nil {
			continue
		}
		err := try(mirror)
		if err == nil {
			return nil
		}
		mirror.failure.Store(&err)
	}
	return try(endpoints[last])
}

// has reports whether the cache has this registry's copy of a blob.
func (r *registry) has(desc ocispec.Descriptor) bool {
	_, err := os.Stat(r.blobs.path(desc.Digest))
	return err == nil
}

// fetch holds a blob in the cache, and downloads it if it is absent.
func (r *registry) fetch(ctx context.Context, desc ocispec.Descriptor) error {
	if err := cache.Hold(ctx, r.cache.dirs, r.blobs.path(desc.Digest)); err != nil || r.has(desc) {
		return err
	}
	if desc.Size <= 0 {
		return badImage("blob %s claims %d bytes", desc.Digest, desc.Size)
	}
	isForeign := len(desc.URLs) > 0
	desc.URLs = nil // or an image could send the host to any address
	return r.cache.withLock(ctx, "blob-"+desc.Digest.Encoded(), func() error {
		if r.has(desc) {
			return nil
		}
		err := r.tryEach(func(e *endpoint) error {
			return cache.InDraft(r.cache.dirs.Cache, func(drafts string) error {
				return r.download(ctx, e, desc, store{source: r.blobs, dirs: r.cache.dirs, drafts: drafts})
			})
		})
		switch {
		case err == nil:
			return nil
		case errdefs.IsFailedPrecondition(err):
			return corrupt(desc)
		case errdefs.IsNotFound(err) && r.isTagCached:
			return errStaleTag
		case errdefs.IsNotFound(err) && isForeign:
			return badImage("blob %s is kept outside the registry, from where nothing is fetched; "+
				"push the image with all its layers", desc.Digest)
		case errdefs.IsNotFound(err):
			return badImage("the registry has lost blob %s; push the image again", desc.Digest)
		default:
			return r.explain(ctx, err)
		}
	})
}

// download copies one blob from an endpoint to the store into, and reports the progress of a layer.
func (r *registry) download(ctx context.Context, from *endpoint, desc ocispec.Descriptor, into store) error {
	fetcher, err := from.Fetcher(ctx, from.name.String())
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
	step := provider.Progress{Action: "download", Item: shortName(desc), Total: desc.Size}
	progress := r.cache.progressReader(ctx, limited, step)
	return progress.finish(content.WriteBlob(ctx, into, desc.Digest.String(), progress, desc))
}

// shortName returns the start of a blob's digest, for progress reports.
func shortName(desc ocispec.Descriptor) string { return desc.Digest.Encoded()[:12] }

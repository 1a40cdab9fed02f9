//go:build linux

package image

import (
	"context"
	"fmt"
	"slices"

	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/provider"
)

// Pin is [Prepare] for another machine. It returns a reference with a digest, by which that machine can pull exactly
// this image. For an image in a registry, Pin fetches no layer. An image on this machine's disk is checked as if it
// were to run here, and pushed to repository.
func Pin(ctx context.Context, cfg provider.Config, repository string) (_ *Image, pinned string, _ error) {
	ctx = withoutLogging(ctx)
	img, err := withCache(cfg, func(c imageCache, ref imageref.Ref) (*Image, error) {
		isLocal := ref.Kind != imageref.Registry
		if !isLocal {
			repository = ref.Name
		} else if repository == "" {
			return nil, &provider.Obstacle{
				Reason: "the cluster cannot read this machine's disk",
				Remedy: "push the image to a registry, or set Options.Repository",
			}
		}
		name, err := reference.ParseNormalizedNamed(repository)
		if err != nil {
			return nil, fmt.Errorf("repository %q: %w", repository, err)
		}
		src, m, err := c.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		hasURLs := func(part ocispec.Descriptor) bool { return len(part.URLs) > 0 }
		if hasURLs(m.Config) || slices.ContainsFunc(m.Layers, hasURLs) {
			return nil, badImage("the image names other addresses for its parts, which a node would fetch from")
		}
		pinned = name.Name() + "@" + m.self.Digest.String()
		if isLocal {
			if err := c.unpackLayers(ctx, src, m, new(Image)); err != nil {
				return nil, err
			}
			if err := c.push(ctx, src, m, name, pinned); err != nil {
				return nil, fmt.Errorf("push to %s: %w", name.Name(), withoutURL(err))
			}
		}
		return m.describe(), src.commit()
	})
	return img, pinned, err
}

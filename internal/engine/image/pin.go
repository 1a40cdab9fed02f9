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

// Pin is [Prepare] for another machine. It returns the reference, with a digest, by
// which that can pull exactly this image. Of one in a registry it fetches no layer.
// One on this machine's disk is checked as if it were to run here, and pushed to repository.
func Pin(ctx context.Context, cfg provider.Config, repository string) (_ *Image, pinned string, _ error) {
	img, err := obtain(cfg, func(c library, ref imageref.Ref) (*Image, error) {
		isLocal, ctx := ref.Kind != imageref.Registry, quiet(ctx)
		if !isLocal {
			repository = ref.Name
		} else if repository == "" {
			return nil, &provider.Obstacle{Reason: "the cluster cannot read this machine's disk", Remedy: "push the image to a registry, or set Options.Repository"}
		}
		name, err := reference.ParseNormalizedNamed(repository)
		if err != nil {
			return nil, fmt.Errorf("repository %q: %w", repository, err)
		}
		src, m, err := c.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		if slices.ContainsFunc(append(slices.Clone(m.Layers), m.Config), func(part ocispec.Descriptor) bool { return len(part.URLs) > 0 }) {
			return nil, bad("it names other addresses for its parts, which a node would fetch from")
		}
		pinned = name.Name() + "@" + m.self.Digest.String()
		if isLocal {
			if err := c.stack(ctx, src, m, new(Image)); err != nil {
				return nil, err
			}
			if err := c.push(ctx, src, m, reference.Domain(name), pinned); err != nil {
				return nil, fmt.Errorf("push to %s: %w", name.Name(), withoutURL(err))
			}
		}
		return m.describe(), src.commit()
	})
	return img, pinned, err
}

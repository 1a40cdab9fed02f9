//go:build linux

package image

import (
	"context"
	"fmt"
	"slices"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/core/remotes"
	"github.com/containerd/errdefs"
	"github.com/distribution/reference"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/imageref"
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

func (c library) push(ctx context.Context, src source, m *manifest, host, pinned string) error {
	return c.exclusively(ctx, "push-"+m.self.Digest.Encoded(), func() error {
		resolver := newResolver(ctx, host)
		if _, _, err := resolver.Resolve(ctx, pinned); err == nil {
			return nil
		}
		pusher, err := resolver.Pusher(ctx, pinned)
		for _, desc := range append(slices.Clone(m.Layers), m.Config, m.self) {
			if err == nil {
				err = c.pushBlob(ctx, src, desc, pusher)
			}
		}
		return err
	})
}

func (c library) pushBlob(ctx context.Context, src source, desc ocispec.Descriptor, pusher remotes.Pusher) error {
	if err := src.fetch(ctx, desc); err != nil {
		return err
	}
	blob, err := src.open(desc)
	if err != nil {
		return err
	}
	defer blob.Close()
	w, err := pusher.Push(ctx, desc)
	if errdefs.IsAlreadyExists(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer w.Close()
	return content.Copy(ctx, w, blob, desc.Size, desc.Digest) // which rewinds it if the registry asks for a login
}

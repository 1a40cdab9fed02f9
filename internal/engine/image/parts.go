//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/distribution/reference"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/provider"
)

// Parts are an image as a build starts from it.
type Parts struct {
	// ID is as in [Image].
	ID     string
	Config dockerspec.DockerOCIImage
	Layers []ocispec.Descriptor
	// Open fetches a layer's blob if need be. The caller must check its digest.
	Open func(context.Context, ocispec.Descriptor) (io.ReadCloser, error)
	// IsProven reports whether this image's own source has supplied a layer before. If not, the caller must read it.
	IsProven func(layer int) bool
	// Prove notes that Open has given the right contents for a layer.
	Prove func(layer int) error
}

// WithParts calls use with the parts of cfg's image, which must have layers.
func WithParts(ctx context.Context, cfg provider.Config, use func(Parts) error) error {
	ctx = withoutLogging(ctx)
	_, err := withCache(cfg, func(c imageCache, ref imageref.Ref) (*Image, error) {
		if ref.Feature() != provider.OCIImages {
			return nil, fmt.Errorf("%w: it has no layers to build on", errors.ErrUnsupported)
		}
		src, m, err := c.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		// This marker is not that of an unpacked layer, since the caller checks only the blob's own digest.
		marker := func(i int) string { return c.verifiedMarker(src, m.Layers[i], "") }
		err = use(Parts{
			ID: m.Config.Digest.String(), Config: m.config, Layers: m.Layers,
			Open: func(ctx context.Context, desc ocispec.Descriptor) (io.ReadCloser, error) {
				if err := src.fetch(withoutLogging(ctx), desc); err != nil {
					return nil, err
				}
				return src.open(desc)
			},
			IsProven: func(i int) bool { return exists(marker(i)) },
			Prove: func(i int) error {
				if err := os.MkdirAll(filepath.Dir(marker(i)), 0o700); err != nil {
					return err
				}
				return os.WriteFile(marker(i), nil, 0o600)
			},
		})
		if err != nil {
			return nil, err
		}
		return m.describe(), src.commit()
	})
	return err
}

// Push uploads cfg's image to a registry, under the tag of target.
func Push(ctx context.Context, cfg provider.Config, target string) (pinned string, _ error) {
	name, err := reference.ParseDockerRef(target)
	if _, isTagged := name.(reference.Tagged); err != nil || !isTagged {
		return "", fmt.Errorf("%.200q is not REGISTRY/NAME[:TAG]", target)
	}
	ctx = withoutLogging(ctx)
	_, err = withCache(cfg, func(c imageCache, ref imageref.Ref) (*Image, error) {
		src, m, err := c.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		pinned = name.String() + "@" + m.self.Digest.String()
		if err := c.pushAll(ctx, src, m, newEndpoint(ctx, name), pinned); err != nil {
			return nil, fmt.Errorf("push to %s: %w", name.Name(), withoutURL(err))
		}
		return m.describe(), nil
	})
	return pinned, err
}

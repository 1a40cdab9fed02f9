//go:build linux

package image

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"runtime"
	"slices"
	"strings"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
)

const (
	maxDocument   = 4 << 20
	maxIndexDepth = 4
	maxLayers     = 127
)

var thisPlatform = platforms.Only(platforms.DefaultSpec())

type manifest struct {
	ocispec.Manifest
	self   ocispec.Descriptor
	config ocispec.Image
}

// readManifest finds the image for this platform under root.
func readManifest(ctx context.Context, src source, root ocispec.Descriptor) (*manifest, error) {
	for depth := 0; images.IsIndexType(root.MediaType); depth++ {
		if depth == maxIndexDepth {
			return nil, bad("its indexes nest too deeply")
		}
		var index ocispec.Index
		err := readDocument(ctx, src, root, &index)
		if err == nil {
			root, err = pickPlatform(index.Manifests)
		}
		if err != nil {
			return nil, err
		}
	}
	if !images.IsManifestType(root.MediaType) {
		return nil, bad("it is a %.80q, not a container image", root.MediaType)
	}
	m := &manifest{self: root}
	if err := readDocument(ctx, src, root, &m.Manifest); err != nil {
		return nil, err
	}
	if !images.IsConfigType(m.Config.MediaType) {
		return nil, bad("it is a %.80q, not a container image", m.Config.MediaType)
	}
	if err := readDocument(ctx, src, m.Config, &m.config); err != nil {
		return nil, err
	}
	return m, m.check()
}

func (m *manifest) check() error {
	diffs := m.config.RootFS.DiffIDs
	switch {
	case m.config.Architecture != "" && !thisPlatform.Match(m.config.Platform):
		return wrongPlatform(platforms.Format(m.config.Platform))
	case len(m.Layers) > maxLayers:
		return bad("it has %d layers, and the most is %d", len(m.Layers), maxLayers)
	case len(m.Layers) != len(diffs):
		return bad("its manifest lists %d layers, and its configuration %d", len(m.Layers), len(diffs))
	}
	for i, layer := range m.Layers {
		if !images.IsLayerType(layer.MediaType) {
			return bad("a layer is a %.80q", layer.MediaType)
		}
		for _, d := range []digest.Digest{layer.Digest, diffs[i]} {
			if err := checkDigest(d); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkDigest must pass before a digest is used in a path.
func checkDigest(d digest.Digest) error {
	if err := d.Validate(); err != nil {
		return bad("digest %.80q: %w", d, err)
	}
	return nil
}

func wrongPlatform(found ...string) error {
	return bad("it is built for %.200q; use one for linux/%s", strings.Join(found, ", "), runtime.GOARCH)
}

func pickPlatform(choices []ocispec.Descriptor) (ocispec.Descriptor, error) {
	var best *ocispec.Descriptor
	var others []string
	for _, choice := range choices {
		switch p := choice.Platform; {
		case p != nil && !thisPlatform.Match(*p):
			others = append(others, platforms.Format(*p))
		case best == nil, p != nil && (best.Platform == nil || thisPlatform.Less(*p, *best.Platform)):
			best = &choice
		}
	}
	if best == nil {
		return ocispec.Descriptor{}, wrongPlatform(slices.Compact(others)...)
	}
	return *best, nil
}

func readDocument(ctx context.Context, src source, desc ocispec.Descriptor, into any) error {
	if err := checkDigest(desc.Digest); err != nil {
		return err
	}
	if desc.Size < 0 || desc.Size > maxDocument {
		return bad("%s has %d bytes, and the most is %d", desc.Digest, desc.Size, maxDocument)
	}
	if err := src.fetch(ctx, desc); err != nil {
		return err
	}
	blob, err := src.open(desc)
	if err != nil {
		return err
	}
	defer blob.Close()
	data, err := io.ReadAll(io.LimitReader(blob, maxDocument+1))
	if err != nil {
		return err
	}
	if desc.Digest.Algorithm().FromBytes(data) != desc.Digest {
		return corrupt(desc)
	}
	return decode(desc.Digest.String(), data, into)
}

func decode(name string, data []byte, into any) error {
	if err := json.Unmarshal(bytes.TrimPrefix(data, []byte("\ufeff")), into); err != nil {
		return bad("%s: %w", name, err)
	}
	return nil
}

func corrupt(desc ocispec.Descriptor) error {
	return bad("blob %s does not match its digest; build or copy the image again", desc.Digest)
}

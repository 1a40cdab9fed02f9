//go:build linux

package image

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"runtime"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/platforms"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/text/decode"
)

const (
	// maxDocument bounds the size of an index, a manifest or a configuration.
	maxDocument   = 4 << 20
	maxIndexDepth = 4
	maxLayers     = 127

	schemaVersion = 2
)

// A manifest is an image's manifest, with the descriptor that points to it and the image's configuration.
type manifest struct {
	ocispec.Manifest
	self   ocispec.Descriptor
	config dockerspec.DockerOCIImage
}

// readManifest finds the image for this platform under root.
func readManifest(ctx context.Context, src source, root ocispec.Descriptor) (*manifest, error) {
	for depth := 0; images.IsIndexType(root.MediaType); depth++ {
		if depth == maxIndexDepth {
			return nil, tooLarge("the image's indexes nest more than %d deep", maxIndexDepth)
		}
		var index ocispec.Index
		if err := readDocument(ctx, src, root, &index); err != nil {
			return nil, err
		}
		if err := checkSchema(index.SchemaVersion); err != nil {
			return nil, err
		}
		next, err := pickPlatform(index.Manifests)
		if err != nil {
			return nil, err
		}
		root = next
	}
	if !images.IsManifestType(root.MediaType) {
		return nil, badImage("the reference names a %.80q, not a container image", root.MediaType)
	}
	m := &manifest{self: root}
	if err := readDocument(ctx, src, root, &m.Manifest); err != nil {
		return nil, err
	}
	if err := checkSchema(m.SchemaVersion); err != nil {
		return nil, err
	}
	if !images.IsConfigType(m.Config.MediaType) {
		return nil, badImage("the reference names a %.80q, not a container image", m.Config.MediaType)
	}
	if err := readDocument(ctx, src, m.Config, &m.config); err != nil {
		return nil, err
	}
	return m, m.check()
}

// check fails if the image cannot run here, is past a limit, or has a malformed list of layers.
func (m *manifest) check() error {
	diffs := m.config.RootFS.DiffIDs
	platform := m.config.Platform
	platform.Architecture = cmp.Or(platform.Architecture, runtime.GOARCH)
	switch {
	case !runsHere(&platform):
		return wrongPlatform(platforms.Format(platform))
	case cmp.Or(m.config.RootFS.Type, "layers") != "layers":
		return badImage("the image's root filesystem is of type %.80q, and not made of layers", m.config.RootFS.Type)
	case len(m.Layers) > maxLayers:
		return tooLarge("the image has %d layers, and the most is %d", len(m.Layers), maxLayers)
	case len(m.Layers) != len(diffs):
		return badImage("the image's manifest lists %d layers, and its configuration %d", len(m.Layers), len(diffs))
	}
	room := int64(maxImageSize)
	for i, layer := range m.Layers {
		if layer.Size > room {
			return tooLarge("the image's layers add up to more than %d GiB", maxImageSize>>30)
		}
		room -= max(0, layer.Size)
		if !images.IsLayerType(layer.MediaType) {
			return badImage("a layer is a %.80q", layer.MediaType)
		}
		for _, d := range []digest.Digest{layer.Digest, diffs[i]} {
			if err := checkDigest(d); err != nil {
				return err
			}
		}
	}
	return nil
}

// checkDigest fails for a malformed digest. It must pass before a digest is used in a path.
func checkDigest(d digest.Digest) error {
	if err := d.Validate(); err != nil {
		return badImage("digest %.80q: %w", d, err)
	}
	return nil
}

// checkSchema fails unless an index or a manifest has the one schema version that this package reads.
func checkSchema(version int) error {
	switch {
	case version > schemaVersion:
		return badImage("%w: the image has schema version %d, and this version reads %d; upgrade",
			errors.ErrUnsupported, version, schemaVersion)
	case version < schemaVersion:
		return badImage("the image has schema version %d, and not %d; build it again", version, schemaVersion)
	}
	return nil
}

// readDocument fetches the JSON blob that desc points to, checks its digest, and decodes it.
func readDocument(ctx context.Context, src source, desc ocispec.Descriptor, into any) error {
	if err := checkDigest(desc.Digest); err != nil {
		return err
	}
	if desc.Size > maxDocument {
		return documentTooLarge(desc.Digest.String())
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
	return parseJSON(desc.Digest.String(), data, into)
}

// documentTooLarge returns the error for a document that is larger than maxDocument.
func documentTooLarge(name string) error {
	return tooLarge("%s is larger than %d MiB", name, maxDocument>>20)
}

// parseJSON decodes the document with the given name.
func parseJSON(name string, data []byte, into any) error {
	if err := json.Unmarshal([]byte(decode.Text(data)), into); err != nil {
		return badImage("%s: %w", name, err)
	}
	return nil
}

// corrupt returns the error for a blob that does not match its digest.
func corrupt(desc ocispec.Descriptor) error {
	return badImage("blob %s does not match its digest; build or copy the image again", desc.Digest)
}

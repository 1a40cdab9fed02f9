// Package imagetest builds small OCI images for tests.
package imagetest

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/require"
)

// An Entry is one member of a layer.
type Entry struct {
	tar.Header
	Data string
}

// File returns a regular file, or a directory if name ends in a slash.
func File(name string, mode int64, data string) Entry {
	kind := byte(tar.TypeReg)
	if strings.HasSuffix(name, "/") {
		kind = tar.TypeDir
	}
	return Entry{tar.Header{Typeflag: kind, Name: name, Mode: mode, Size: int64(len(data))}, data}
}

// Symlink returns a symbolic link.
func Symlink(name, target string) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777}}
}

// Link returns a hard link.
func Link(name, target string, mode int64) Entry {
	return Entry{Header: tar.Header{Typeflag: tar.TypeLink, Name: name, Linkname: target, Mode: mode}}
}

// OwnedBy returns e with id as both its user and its group.
func (e Entry) OwnedBy(id int) Entry {
	e.Uid = id
	e.Gid = id
	return e
}

// WithXattr returns e with one extended attribute.
func (e Entry) WithXattr(name, value string) Entry {
	e.PAXRecords = map[string]string{"SCHILY.xattr." + name: value}
	return e
}

// Tar returns an uncompressed layer.
func Tar(t testing.TB, entries ...Entry) []byte {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, entry := range entries {
		require.NoError(t, w.WriteHeader(&entry.Header))
		_, err := w.Write([]byte(entry.Data))
		require.NoError(t, err)
	}
	require.NoError(t, w.Close())
	return archive.Bytes()
}

// An Image is what a [Layout] stores.
type Image struct {
	Config ocispec.ImageConfig
	// Layers are uncompressed, bottom first.
	Layers [][]byte
	// MediaType is that of the layers. The default is no compression.
	MediaType string
	// Arch defaults to this machine's.
	Arch string
}

// A Layout is a directory in the OCI image layout format, to which a test adds images.
type Layout struct {
	Dir   string
	t     testing.TB
	index ocispec.Index
}

// NewLayout creates an empty layout in a temporary directory.
func NewLayout(t testing.TB) *Layout {
	l := &Layout{Dir: t.TempDir(), t: t}
	require.NoError(t, os.MkdirAll(filepath.Join(l.Dir, "blobs", "sha256"), 0o755))
	marker := filepath.Join(l.Dir, ocispec.ImageLayoutFile)
	require.NoError(t, os.WriteFile(marker, []byte(`{"imageLayoutVersion":"1.0.0"}`), 0o644))
	return l
}

// Write stores one image in a new layout, and returns its reference.
func Write(t testing.TB, img Image) string {
	l := NewLayout(t)
	return l.Tag("latest", l.Add(img))
}

// BlobPath is where a blob is stored.
func (l *Layout) BlobPath(d digest.Digest) string {
	return filepath.Join(l.Dir, "blobs", "sha256", d.Encoded())
}

// writeBlob stores data under its digest.
func (l *Layout) writeBlob(mediaType string, data []byte) ocispec.Descriptor {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	require.NoError(l.t, os.WriteFile(l.BlobPath(desc.Digest), data, 0o644))
	return desc
}

// Document stores a value as JSON.
func (l *Layout) Document(mediaType string, value any) ocispec.Descriptor {
	data, err := json.Marshal(value)
	require.NoError(l.t, err)
	return l.writeBlob(mediaType, data)
}

// Read decodes a stored document.
func (l *Layout) Read(desc ocispec.Descriptor, into any) {
	data, err := os.ReadFile(l.BlobPath(desc.Digest))
	require.NoError(l.t, err)
	require.NoError(l.t, json.Unmarshal(data, into))
}

var version2 = specs.Versioned{SchemaVersion: 2}

// Add stores an image and returns its manifest.
func (l *Layout) Add(img Image) ocispec.Descriptor {
	config := ocispec.Image{Platform: ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}, Config: img.Config}
	if img.Arch != "" {
		config.Architecture = img.Arch
	}
	config.RootFS.Type = "layers"
	manifest := ocispec.Manifest{Versioned: version2, MediaType: ocispec.MediaTypeImageManifest}
	for _, layer := range img.Layers {
		config.RootFS.DiffIDs = append(config.RootFS.DiffIDs, digest.FromBytes(layer))
		manifest.Layers = append(manifest.Layers, l.writeLayer(img.MediaType, layer))
	}
	manifest.Config = l.Document(ocispec.MediaTypeImageConfig, config)
	desc := l.Document(manifest.MediaType, manifest)
	desc.Platform = &config.Platform
	return desc
}

// writeLayer compresses an uncompressed layer as mediaType says, and stores the result.
func (l *Layout) writeLayer(mediaType string, plain []byte) ocispec.Descriptor {
	switch mediaType {
	case ocispec.MediaTypeImageLayerGzip:
		var compressed bytes.Buffer
		w, err := gzip.NewWriterLevel(&compressed, gzip.BestSpeed)
		require.NoError(l.t, err)
		_, err = w.Write(plain)
		require.NoError(l.t, err)
		require.NoError(l.t, w.Close())
		return l.writeBlob(mediaType, compressed.Bytes())
	case ocispec.MediaTypeImageLayerZstd:
		w, err := zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest))
		require.NoError(l.t, err)
		return l.writeBlob(mediaType, w.EncodeAll(plain, nil))
	default:
		return l.writeBlob(ocispec.MediaTypeImageLayer, plain)
	}
}

// Index stores a multi-platform index.
func (l *Layout) Index(manifests ...ocispec.Descriptor) ocispec.Descriptor {
	return l.Document(ocispec.MediaTypeImageIndex, ocispec.Index{
		Versioned: version2,
		MediaType: ocispec.MediaTypeImageIndex,
		Manifests: manifests,
	})
}

// Tag names a manifest or index, and returns its reference.
func (l *Layout) Tag(tag string, desc ocispec.Descriptor) string {
	desc.Annotations = map[string]string{ocispec.AnnotationRefName: tag}
	l.index.Versioned = version2
	l.index.Manifests = append(l.index.Manifests, desc)
	data, err := json.Marshal(l.index)
	require.NoError(l.t, err)
	require.NoError(l.t, os.WriteFile(filepath.Join(l.Dir, ocispec.ImageIndexFile), data, 0o644))
	return "oci:" + l.Dir + ":" + tag
}

package build

import (
	"archive/tar"
	"context"
	"encoding/json"
	"io"
	"maps"
	"os"
	"path"
	"slices"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/engine/imageref"
)

// Export writes an image as a tar archive, which `docker load` and `podman load` read. It is an OCI layout with
// Docker's manifest.json in it.
func Export(ctx context.Context, m *sandbox.Manager, image string, w io.Writer) error {
	return withImage(ctx, m, image, func(s *session, ref imageref.Ref) error {
		img, err := s.importImage(ctx, ref, false, "")
		if err != nil {
			return err
		}
		desc, err := s.putManifest(img)
		if err != nil {
			return err
		}
		var manifest ocispec.Manifest
		if err := s.store.ReadBlob(desc.Digest, &manifest); err != nil {
			return err
		}
		archive := tar.NewWriter(w)
		if err := writeIndexes(archive, ref, desc, manifest); err != nil {
			return err
		}
		written := map[digest.Digest]bool{}
		for _, blob := range slices.Concat([]ocispec.Descriptor{desc, manifest.Config}, manifest.Layers) {
			if ctx.Err() != nil {
				return context.Cause(ctx)
			}
			if !written[blob.Digest] {
				written[blob.Digest] = true
				if err := s.exportBlob(archive, blob); err != nil {
					return err
				}
			}
		}
		return archive.Close()
	})
}

// pathInLayout returns where a layout has a blob.
func pathInLayout(blob ocispec.Descriptor) string {
	return path.Join(ocispec.ImageBlobsDir, blob.Digest.Algorithm().String(), blob.Digest.Encoded())
}

// writeIndexes writes the files that lead to an image's manifest, with its name if it has one.
func writeIndexes(archive *tar.Writer, ref imageref.Ref, desc ocispec.Descriptor, manifest ocispec.Manifest) error {
	forDocker := struct {
		Config           string
		RepoTags, Layers []string
	}{Config: pathInLayout(manifest.Config), Layers: []string{}}
	for _, layer := range manifest.Layers {
		forDocker.Layers = append(forDocker.Layers, pathInLayout(layer))
	}
	if name, err := reference.ParseDockerRef(ref.Name); err == nil {
		if _, isTagged := name.(reference.Tagged); isTagged {
			forDocker.RepoTags = []string{reference.FamiliarString(name)}
			desc.Annotations = map[string]string{
				"io.containerd.image.name": name.String(), ocispec.AnnotationRefName: reference.FamiliarString(name),
			}
		}
	}
	index := ocispec.Index{Versioned: specs.Versioned{SchemaVersion: 2}, Manifests: []ocispec.Descriptor{desc}}
	documents := map[string]any{
		ocispec.ImageLayoutFile: ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion},
		ocispec.ImageIndexFile:  index,
		"manifest.json":         []any{forDocker},
	}
	for _, name := range slices.Sorted(maps.Keys(documents)) {
		data, err := json.Marshal(documents[name])
		if err != nil {
			return err
		}
		if err := archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(data))}); err != nil {
			return err
		}
		if _, err := archive.Write(data); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) exportBlob(archive *tar.Writer, blob ocispec.Descriptor) error {
	file, err := os.Open(s.store.BlobPath(blob.Digest))
	if err != nil {
		return err
	}
	defer file.Close()
	if err := archive.WriteHeader(&tar.Header{Name: pathInLayout(blob), Mode: 0o644, Size: blob.Size}); err != nil {
		return err
	}
	_, err = io.Copy(archive, file)
	return err
}

package build

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"syscall"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/buildhost"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/provider"
)

// A session is one use of a namespace's built images. None of them is collected while it lasts.
type session struct {
	manager *sandbox.Manager
	host    *buildhost.Host
	store   built.Draft
	// dirs hold what the session uses of the cache.
	dirs provider.Dirs
}

func withSession(ctx context.Context, m *sandbox.Manager, work func(*session) error) error {
	if _, err := m.Snapshots(); err != nil { // the manager is closed
		return err
	}
	host := handle.Value(m)
	err := host.Images.Write(ctx, func(draft built.Draft) error {
		dirs := provider.Dirs{Work: draft.Dir, Cache: host.CacheDir}
		defer cache.Drop(dirs)
		return work(&session{manager: m, host: host, store: draft, dirs: dirs})
	})
	if errors.Is(err, syscall.ENOSPC) && !errors.Is(err, sandbox.ErrNoSpace) {
		return fmt.Errorf("%w: %w", sandbox.ErrNoSpace, err)
	}
	return err
}

// providerConfig returns what package image needs in order to read an image.
func (s *session) providerConfig(ref imageref.Ref, pull bool) provider.Config {
	if ref.Kind == imageref.Built {
		ref = imageref.Ref{Kind: imageref.Layout, Path: s.store.Layout(ref.Name, ref.Digest)}
	}
	return provider.Config{Image: ref.String(), Pull: pull, Dirs: s.dirs, Progress: s.host.Progress}
}

// A draftImage is an image whose layers are in the store, and whose configuration may still change.
type draftImage struct {
	dockerspec.DockerOCIImage
	layers []ocispec.Descriptor
}

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// scratch returns the image that has nothing.
func scratch() draftImage {
	var img draftImage
	img.Platform = ocispec.Platform{OS: "linux", Architecture: runtime.GOARCH}
	img.RootFS = ocispec.RootFS{Type: "layers", DiffIDs: []digest.Digest{}}
	return img
}

// clone returns a copy that shares nothing that a step changes.
func (img draftImage) clone() draftImage {
	img.layers = slices.Clone(img.layers)
	img.RootFS.DiffIDs = slices.Clone(img.RootFS.DiffIDs)
	img.History = slices.Clone(img.History)
	c := &img.Config
	c.Env = slices.Clone(c.Env)
	c.OnBuild = slices.Clone(c.OnBuild)
	c.Labels = maps.Clone(c.Labels)
	c.Volumes = maps.Clone(c.Volumes)
	c.ExposedPorts = maps.Clone(c.ExposedPorts)
	return img
}

// add appends the result of a step, and notes it in the history as createdBy.
func (img *draftImage) add(step built.Step, createdBy string) {
	if !step.Created.IsZero() {
		img.Created = &step.Created
	}
	hasLayer := step.Layer.Digest != ""
	img.History = append(img.History, ocispec.History{Created: img.Created, CreatedBy: createdBy, EmptyLayer: !hasLayer})
	if hasLayer {
		img.layers = append(img.layers, step.Layer)
		img.RootFS.DiffIDs = append(img.RootFS.DiffIDs, step.DiffID)
	}
}

// putManifest stores an image's configuration and its manifest.
func (s *session) putManifest(img draftImage) (ocispec.Descriptor, error) {
	data, err := json.Marshal(img.DockerOCIImage)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	if len(data) > maxConfiguration {
		const format = "%w: the image's configuration, with its history, is larger than %d MiB"
		return ocispec.Descriptor{}, fmt.Errorf(format, sandbox.ErrLimit, maxConfiguration>>20)
	}
	config, err := s.store.PutBytes(ocispec.MediaTypeImageConfig, data)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	data, err = json.Marshal(ocispec.Manifest{
		Versioned: specs.Versioned{SchemaVersion: 2}, MediaType: ocispec.MediaTypeImageManifest,
		Config: config, Layers: append([]ocispec.Descriptor{}, img.layers...),
	})
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	return s.store.PutBytes(ocispec.MediaTypeImageManifest, data)
}

// maxLayers and maxConfiguration are the most that an engine runs.
const maxLayers, maxConfiguration = 127, 4 << 20

// tag stores an image under a name.
func (s *session) tag(name string, img draftImage) (Image, error) {
	if len(img.layers) > maxLayers {
		const format = "%w: the image has %d layers, and the most is %d"
		return Image{}, fmt.Errorf(format, sandbox.ErrLimit, len(img.layers), maxLayers)
	}
	manifest, err := s.putManifest(img)
	if err != nil {
		return Image{}, err
	}
	if err := s.store.Tag(name, manifest); err != nil {
		return Image{}, err
	}
	return describe(s.host.Images, name, manifest)
}

// lend returns a reference by which the manager runs an image that has no name, until release is called.
func (s *session) lend(img draftImage) (_ imageref.Ref, release func(), _ error) {
	manifest, err := s.putManifest(img)
	if err != nil {
		return imageref.Ref{}, nil, err
	}
	name, release, err := s.store.Lend(manifest)
	return imageref.Ref{Kind: imageref.Built, Name: name, Digest: manifest.Digest}, release, err
}

package build

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// An Image is a built image.
type Image struct {
	// Name is NAME[:TAG]. Ref is "built:NAME@DIGEST", which means this build even once the name has moved on.
	Name string `json:"name"`
	Ref  string `json:"ref"`
	// ID is the digest of its configuration, as in [sandbox.Info.ImageID].
	ID string `json:"id"`
	// Size is the bytes of its compressed layers, of which other images may share some.
	Size    int64     `json:"size"`
	Created time.Time `json:"created,omitzero"`
}

func describe(store *built.Store, name string, desc ocispec.Descriptor) (Image, error) {
	var manifest ocispec.Manifest
	if err := store.ReadBlob(desc.Digest, &manifest); err != nil {
		return Image{}, err
	}
	var config ocispec.Image
	if err := store.ReadBlob(manifest.Config.Digest, &config); err != nil {
		return Image{}, err
	}
	ref := imageref.Ref{Kind: imageref.Built, Name: name, Digest: desc.Digest}
	img := Image{Name: name, Ref: ref.String(), ID: manifest.Config.Digest.String()}
	if config.Created != nil {
		img.Created = *config.Created
	}
	for _, layer := range manifest.Layers {
		img.Size += layer.Size
	}
	return img, nil
}

// List returns the images that have a name in the manager's namespace, in the order of their names.
func List(ctx context.Context, m *sandbox.Manager) (images []Image, _ error) {
	store := handle.Value(m).Images
	err := store.Share(ctx, func() error {
		names, err := store.Names()
		for _, n := range names {
			img, err := describe(store, n.Name, n.Manifest)
			if err != nil {
				return err
			}
			images = append(images, img)
		}
		return err
	})
	return images, err
}

// Remove deletes a name. Its image stays for as long as a sandbox, a save or a snapshot stands on it, and the next
// collection after that frees it.
func Remove(m *sandbox.Manager, name string) error {
	name, err := parseName(name)
	if err != nil {
		return err
	}
	return handle.Value(m).Images.Remove(name)
}

// Prune deletes the cached steps, the caches of RUN --mount, and the images that nothing needs. It returns the bytes
// that the images and the steps took, and gives [sandbox.ErrInUse] while a build runs.
func Prune(ctx context.Context, m *sandbox.Manager) (freed int64, _ error) {
	freed, err := handle.Value(m).CollectImages(ctx, time.Now())
	if errors.Is(err, built.ErrBusy) {
		return 0, fmt.Errorf("%w: %w", sandbox.ErrInUse, err)
	}
	volumes, listErr := m.Volumes(ctx)
	failures := []error{err, listErr}
	for _, v := range volumes {
		if isCacheVolume(v.Name) {
			failures = append(failures, m.RemoveVolume(ctx, v.Name))
		}
	}
	return freed, errors.Join(failures...)
}

// Pull asks the registry what a reference means now, and puts that image in the cache, so that a sandbox needs no
// network to start from it.
func Pull(ctx context.Context, m *sandbox.Manager, image string) error {
	return withImage(ctx, m, image, func(s *session, ref imageref.Ref) error {
		_, err := s.unpack(ctx, ref, true)
		return err
	})
}

// Tag gives a name to any image that has layers, and copies it among the built ones if it is not there.
func Tag(ctx context.Context, m *sandbox.Manager, image, name string) (result Image, _ error) {
	name, err := parseName(name)
	if err != nil {
		return Image{}, err
	}
	err = withImage(ctx, m, image, func(s *session, ref imageref.Ref) error {
		img, err := s.importImage(ctx, ref, false, "")
		if err != nil {
			return err
		}
		result, err = s.tag(name, img)
		return err
	})
	return result, err
}

// Copy gives a built image, under the same name, to another namespace of the manager. They share it on the disk.
func Copy(ctx context.Context, from, to *sandbox.Manager, image string) (result Image, _ error) {
	source := handle.Value(from)
	ref, err := source.AdmitImage(image)
	if err != nil {
		return Image{}, err
	}
	if ref.Kind != imageref.Built {
		return Image{}, errs.Invalidf("image", "%.100q is not built:NAME", image)
	}
	err = withSession(ctx, to, func(s *session) error {
		manifest, err := s.store.CopyFrom(ctx, source.Images, ref.Name, ref.Digest)
		if err != nil {
			return err
		}
		if err := s.store.Tag(ref.Name, manifest); err != nil {
			return err
		}
		result, err = describe(s.host.Images, ref.Name, manifest)
		return err
	})
	return result, err
}

// Import makes an image of the files in a tar archive, which may be compressed. If limit is set, files of more bytes
// than that are refused.
func Import(ctx context.Context, m *sandbox.Manager, archive io.Reader, name string, limit int64) (Image, error) {
	name, err := parseName(name)
	if err != nil {
		return Image{}, err
	}
	var result Image
	err = withSession(ctx, m, func(s *session) error {
		layer, err := s.writeLayer(ctx, func(w *layerWriter) error {
			w.limit = min(w.limit, cmp.Or(limit, w.limit))
			c := &copier{transfer: transfer{Dest: "/"}, placer: newPlacer(w, noFiles{})}
			return c.unpack(ctx, archive)
		})
		if err != nil {
			return err
		}
		img := scratch()
		img.add(layer, "import")
		result, err = s.tag(name, img)
		return err
	})
	return result, err
}

// Push uploads an image to target, which is REGISTRY/NAME[:TAG]. It returns that with the digest.
func Push(ctx context.Context, m *sandbox.Manager, image, target string) (pinned string, _ error) {
	err := withImage(ctx, m, image, func(s *session, ref imageref.Ref) (err error) {
		pinned, err = s.push(ctx, ref, target)
		return err
	})
	return pinned, err
}

// withImage calls work with the reference of an image that has layers, as a [sandbox.Spec] would name it.
func withImage(ctx context.Context, m *sandbox.Manager, image string, work func(*session, imageref.Ref) error) error {
	return withSession(ctx, m, func(s *session) error {
		ref, err := s.host.AdmitImage(image)
		if err != nil {
			return err
		}
		if ref.Feature() != provider.OCIImages || ref.Kind == imageref.Dockerfile {
			return unsupported("the image %.100q has no layers", image)
		}
		return work(s, ref)
	})
}

// Commit makes an image of a filesystem or memory snapshot: its image, with its changes and its mounted directories as
// further layers, and with its user and working directory. Variables are not taken, since a snapshot has none.
func Commit(ctx context.Context, m *sandbox.Manager, id snapshot.ID, name string) (result Image, _ error) {
	name, err := parseName(name)
	if err != nil {
		return Image{}, err
	}
	store, err := m.Snapshots()
	if err != nil {
		return Image{}, err
	}
	info, err := store.Get(ctx, id)
	if err != nil {
		return Image{}, err
	}
	if info.Kind == snapshot.Directory {
		return Image{}, errs.Invalidf("snapshot", "%.12s is of a directory, and has no image", info.ID)
	}
	// A snapshot may have come from elsewhere, and must not choose a file of this machine.
	if ref, _ := imageref.Parse(info.Image); ref.Kind != imageref.Registry && ref.Kind != imageref.Built {
		const format = "a commit over %.100q; start the sandbox from a registry's image or a built one"
		return Image{}, unsupported(format, info.Image)
	}
	err = withImage(ctx, m, info.Image, func(s *session, base imageref.Ref) error {
		img, err := s.commit(ctx, base, info.ID)
		if err != nil {
			return err
		}
		result, err = s.tag(name, img)
		return err
	})
	return result, err
}

func (s *session) commit(ctx context.Context, base imageref.Ref, id snapshot.ID) (img draftImage, _ error) {
	var saved catalog.Manifest
	err := s.withSnapshot(ctx, id, func(_ *catalog.Tx, found catalog.Snapshot) error {
		saved = found.Manifest
		return nil
	})
	if err != nil {
		return img, err
	}
	if img, err = s.importImage(ctx, base, false, saved.ImageID); err != nil {
		return img, err
	}
	img.Config.User = cmp.Or(saved.User, img.Config.User)
	img.Config.WorkingDir = cmp.Or(saved.Dir, img.Config.WorkingDir)
	for _, part := range append([]catalog.Mount{{Path: "/", Tree: saved.Root}}, saved.Mounts...) {
		below, err := s.filesOf(ctx, img)
		if err != nil {
			return img, err
		}
		layer, err := s.writeLayer(ctx, func(w *layerWriter) error {
			at, err := resolve(below, part.Path)
			if err != nil {
				return err
			}
			if err := newPlacer(w, below).listDir(path.Dir(at)); err != nil {
				return err
			}
			return s.withSnapshot(ctx, id, func(t *catalog.Tx, _ catalog.Snapshot) error {
				return newTreeExporter(t, w, temporaryFiles{}).export(ctx, part.Tree, at)
			})
		})
		if err != nil {
			return img, err
		}
		img.add(layer, "commit of "+part.Path)
	}
	return img, nil
}

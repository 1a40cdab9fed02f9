package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/buildhost"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/internal/store/built"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
)

// This file has the manager's part in built images: it finds them for a spec, and keeps those that are in use.

// imagesDir, in the state directory, has each namespace's built images.
const imagesDir = "images"

// forBuilds is how package build reaches a manager's insides.
type forBuilds = handle.To[*buildhost.Host]

// newManager returns the manager of one namespace.
func (c *core) newManager(space *persist.Namespace) *Manager {
	m := &Manager{core: c, space: space, logs: c.allLogs.In(space.Name)}
	m.images = built.New(filepath.Join(c.stateDir.Path, imagesDir, catalog.FileName("in", space.Name)))
	m.forBuilds = handle.New(&buildhost.Host{
		Images: m.images, CacheDir: c.stateDir.Cache, Progress: c.cfg.Progress,
		AdmitImage: m.admitImage, CheckHostPath: c.checkHostPath, CollectImages: m.collectImages,
		GateOf: func(sb any) buildhost.Gate { return sb.(*sandbox).gate },
	})
	return m
}

// pinBuilt adds to a built image the digest that its name has now, so that a later build does not change a sandbox.
func (m *Manager) pinBuilt(ref imageref.Ref) (imageref.Ref, error) {
	manifest, err := m.images.Find(ref.Name, ref.Digest)
	ref.Digest = manifest.Digest
	return ref, err
}

// sameBuild returns had if it is one build of the image that asked names, and otherwise asked. So files stay on the
// build that they were made over.
func sameBuild(asked, had string) string {
	askedRef, _ := imageref.Parse(asked) // admit reports what is wrong with it
	hadRef, _ := imageref.Parse(had)
	askedRef, _ = askedRef.Resolved()
	if hadRef.Digest != "" && askedRef.Digest == "" && askedRef.AsBuilt() == hadRef.AsBuilt() {
		return had
	}
	return asked
}

// buildOnDemand returns spec with the built image in the place of a Dockerfile.
func (m *Manager) buildOnDemand(ctx context.Context, spec Spec, dockerfile imageref.Ref) (Spec, error) {
	if m.cfg.Build == nil {
		return spec, fmt.Errorf("%w: the image %s needs Config.Build", errors.ErrUnsupported, dockerfile)
	}
	image, err := m.cfg.Build(ctx, m, dockerfile.Path, dockerfile.AsBuilt().Name, spec)
	spec.Image = image
	return spec, err
}

// imageForProvider returns the reference that a provider is given for an image. A built image is kept from then on for
// the sandbox in dirs.
func (m *Manager) imageForProvider(ctx context.Context, ref imageref.Ref, dirs provider.Dirs) (string, error) {
	if ref.Kind != imageref.Built {
		return ref.String(), nil
	}
	layout, err := m.images.Hold(ctx, dirs, ref.Name, ref.Digest)
	return imageref.Ref{Kind: imageref.Layout, Path: layout}.String(), err
}

// takeImageFrom copies the image of a pool's member, if that is a built one, from the pool's namespace. Whatever is
// saved of the member stands on it.
func (m *Manager) takeImageFrom(ctx context.Context, pools *Manager, image string, dirs provider.Dirs) error {
	ref, _ := imageref.Parse(image) // it has been admitted
	if ref.Kind != imageref.Built || pools == m {
		return nil
	}
	return m.images.Write(ctx, func(draft built.Draft) error {
		if _, err := draft.CopyFrom(ctx, pools.images, ref.Name, ref.Digest); err != nil {
			return err
		}
		_, err := m.imageForProvider(ctx, ref, dirs)
		return err
	})
}

// collectAllImages is collectImages for each namespace, under the manager's retention.
func (c *core) collectAllImages(ctx context.Context, stepsSince time.Time) (freed int64, _ error) {
	dirs, _ := os.ReadDir(filepath.Join(c.stateDir.Path, imagesDir)) // nothing may have been built
	var failures []error
	for _, dir := range dirs {
		m, err := c.in(catalog.NameIn("in", dir.Name()))
		if err != nil {
			continue // it is no namespace's
		}
		bytes, err := m.collectImages(ctx, stepsSince)
		freed += bytes
		if !errors.Is(err, built.ErrBusy) {
			failures = append(failures, err)
		}
	}
	return freed, errors.Join(failures...)
}

// collectImages frees the images that have no name and that nothing stands on, and the steps that are old.
func (m *Manager) collectImages(ctx context.Context, stepsSince time.Time) (freed int64, _ error) {
	inUse := func() (map[string]bool, error) { return m.layoutsInUse(ctx) }
	return m.images.Collect(built.Retention{InUse: inUse, StepsSince: stepsSince, StepBytes: m.cfg.MaxCache})
}

// layoutsInUse returns the layouts of the built images that a sandbox, a name or a snapshot stands on. The holds come
// first, since a sandbox drops its own only once it has been saved.
func (m *Manager) layoutsInUse(ctx context.Context) (map[string]bool, error) {
	layouts, err := cache.Held(ctx, m.stateDir.Cache)
	if err != nil {
		return nil, err
	}
	add := func(image string) {
		if ref, _ := imageref.Parse(image); ref.Kind == imageref.Built {
			layouts[m.images.Layout(ref.Name, ref.Digest)] = true
		}
	}
	listings, err := m.space.List(ctx, nil)
	if err != nil {
		return nil, err
	}
	for _, l := range listings {
		add(l.Image)
	}
	store, err := m.space.Snapshots()
	if err != nil {
		return nil, err
	}
	snapshots, err := store.List(ctx)
	for _, info := range snapshots {
		add(info.Image)
	}
	return layouts, err
}

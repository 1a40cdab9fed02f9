//go:build linux

// Package image turns a reference into directories that overlayfs can stack, one for each layer. The directories are
// cached, shared between images, and safe to prepare from several processes at once. An image is hostile input.
//
// A source is where an image's blobs are: an OCI layout, or the cache's copy of what a registry or an archive
// supplied. To hold a path in the cache is to keep it from being trimmed while a sandbox depends on it.
package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/log"
	"github.com/sirupsen/logrus"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/provider"
)

// An Image is a root filesystem and the defaults that come with it.
type Image struct {
	ID string
	// Layers are directories in overlayfs's format, topmost first.
	Layers []string
	// Mutable is set if the one layer is a user's directory, and not the cache's.
	Mutable bool
	// HostDirs are shown at the same path, as far as everybody may read them.
	HostDirs []HostDir

	Env       map[string]string
	User, Dir string
	Startup   provider.Startup
	Caveats   []string
}

// A HostDir is a directory of the host that the host image shows.
type HostDir struct {
	Path string
	// Hidden are relative to Path.
	Hidden []string
}

// Prepare returns cfg's image. It fetches and unpacks whatever the cache lacks.
func Prepare(ctx context.Context, cfg provider.Config) (*Image, error) {
	return withCache(cfg, func(c imageCache, ref imageref.Ref) (*Image, error) {
		switch ref.Kind {
		case imageref.Host:
			return c.hostImage(ctx, cfg.Dirs)
		case imageref.Dir:
			return dirImage(ref.Path)
		}
		ctx := withoutLogging(ctx)
		src, m, err := c.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		img := m.describe()
		if err := c.unpackLayers(ctx, src, m, img); err != nil {
			return nil, err
		}
		return img, src.commit()
	})
}

// withCache calls get with the cache and the parsed reference of cfg's image, and checks that the result is the image
// that cfg needs. If the registry has dropped what a cached tag stood for, withCache resolves the tag afresh and calls
// get once more.
func withCache(cfg provider.Config, get func(imageCache, imageref.Ref) (*Image, error)) (*Image, error) {
	ref, err := imageref.Parse(cfg.Image)
	if err != nil {
		return nil, err
	}
	report := func(step provider.Progress) {
		step.Image = cfg.Image
		cfg.Progress(step)
	}
	c := imageCache{dirs: cfg.Dirs, dir: filepath.Join(cfg.Dirs.Cache, "images"), pull: cfg.Pull, report: report}
	img, err := get(c, ref)
	if errors.Is(err, errStaleTag) {
		c.pull = true
		img, err = get(c, ref)
	}
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", cfg.Image, err)
	}
	// The host's updates cannot be put off or undone, so files go on over them, as they do on the host itself. Memory
	// cannot, since its processes have the old programs mapped.
	isUpdatedHost := ref.Kind == imageref.Host && strings.HasPrefix(cfg.ImageID, hostIDPrefix) && cfg.Resume == nil
	if cfg.ImageID != "" && cfg.ImageID != img.ID && !isUpdatedHost {
		return nil, fmt.Errorf("image %s: %w: the snapshot was taken over %.19q, and the image is now %.19q",
			cfg.Image, provider.ErrIncompatible, cfg.ImageID, img.ID)
	}
	return img, nil
}

// Settle lays a sandbox's own user, directory and environment over the image's, and returns the result.
func (img *Image) Settle(cfg provider.Config) (_ provider.Info, env map[string]string) {
	env = map[string]string{}
	maps.Copy(env, img.Env)
	maps.Copy(env, cfg.Env)
	return provider.Info{
		ImageID: img.ID, User: cmp.Or(cfg.User, img.User), Dir: cmp.Or(cfg.Dir, img.Dir, "/"),
		Env: env, Startup: img.Startup, Caveats: slices.Clone(img.Caveats),
	}, env
}

// IsAboutOwners reports whether a caveat holds only for an engine that reads no owner marks.
func IsAboutOwners(caveat string) bool { return caveat == lostOwners }

// withoutLogging returns a context that keeps containerd from logging to the embedding program's standard error.
func withoutLogging(ctx context.Context) context.Context {
	logger := logrus.New()
	logger.SetOutput(io.Discard)
	return log.WithLogger(ctx, logrus.NewEntry(logger))
}

// dirImage returns the image whose one layer is a user's directory.
func dirImage(dir string) (*Image, error) {
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, badImage("%s is not a directory", dir)
	}
	return &Image{Layers: []string{dir}, Mutable: true}, nil
}

// find returns the source of an image, and its manifest for this machine.
func (c imageCache) find(ctx context.Context, ref imageref.Ref) (source, *manifest, error) {
	src, root, err := c.open(ctx, ref)
	if err != nil {
		return src, nil, err
	}
	m, err := readManifest(ctx, src, root)
	return src, m, err
}

// describe returns the image without its layers.
func (m *manifest) describe() *Image {
	img := &Image{ID: m.Config.Digest.String(), Env: map[string]string{}, User: m.config.Config.User}
	img.Startup = startupOf(m.config.Config)
	if dir := m.config.Config.WorkingDir; dir != "" {
		img.Dir = path.Join("/", dir)
	}
	for _, entry := range m.config.Config.Env {
		if name, value, ok := strings.Cut(entry, "="); ok && name != "" && !strings.ContainsRune(entry, 0) {
			img.Env[name] = value
		}
	}
	return img
}

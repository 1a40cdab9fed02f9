//go:build linux

// Package image turns a reference into directories that overlayfs can stack.
// They are cached, shared between images, and safe to prepare from several
// processes at once. An image is hostile input.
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
	"time"

	"github.com/containerd/log"
	"github.com/gofrs/flock"
	"github.com/sirupsen/logrus"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/store/cache"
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
	Caveats   []string
}

// A HostDir is a part of the host image.
type HostDir struct {
	Path string
	// Hidden are relative to Path.
	Hidden []string
}

// Prepare fetches and unpacks what is missing of cfg's image.
func Prepare(ctx context.Context, cfg provider.Config) (*Image, error) {
	return obtain(cfg, func(c library, ref imageref.Ref) (*Image, error) {
		switch ref.Kind {
		case imageref.Host:
			return c.hostImage(ctx, cfg.Dirs)
		case imageref.Dir:
			return dirImage(ref.Path)
		}
		ctx := quiet(ctx)
		src, m, err := c.find(ctx, ref)
		if err != nil {
			return nil, err
		}
		img := m.describe()
		if err := c.stack(ctx, src, m, img); err != nil {
			return nil, err
		}
		return img, src.commit()
	})
}

// obtain checks that what get returns is the image that cfg needs.
func obtain(cfg provider.Config, get func(library, imageref.Ref) (*Image, error)) (*Image, error) {
	ref, err := imageref.Parse(cfg.Image)
	if err != nil {
		return nil, err
	}
	c := library{dirs: cfg.Dirs, dir: filepath.Join(cfg.Dirs.Cache, "images"), pull: cfg.Pull, report: func(step provider.Progress) {
		step.Image = cfg.Image
		cfg.Progress(step)
	}}
	img, err := get(c, ref)
	if errors.Is(err, errStaleTag) {
		c.pull = true
		img, err = get(c, ref)
	}
	if err == nil && cfg.ImageID != "" && cfg.ImageID != img.ID {
		err = fmt.Errorf("%w: it was taken over %.19q, and the image is now %.19q", provider.ErrIncompatible, cfg.ImageID, img.ID)
	}
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", cfg.Image, err)
	}
	return img, nil
}

// Settle lays a sandbox's own settings over the image's.
func (img *Image) Settle(cfg provider.Config) (_ provider.Info, env map[string]string) {
	env = map[string]string{}
	maps.Copy(env, img.Env)
	maps.Copy(env, cfg.Env)
	return provider.Info{ImageID: img.ID, User: cmp.Or(cfg.User, img.User), Dir: cmp.Or(cfg.Dir, img.Dir, "/"), Env: env, Caveats: slices.Clone(img.Caveats)}, env
}

// quiet keeps containerd from logging to the embedding program's standard error.
func quiet(ctx context.Context) context.Context {
	logger := logrus.New()
	logger.SetOutput(io.Discard)
	return log.WithLogger(ctx, logrus.NewEntry(logger))
}

func dirImage(dir string) (*Image, error) {
	if info, err := os.Stat(dir); err != nil || !info.IsDir() {
		return nil, bad("%s is not a directory", dir)
	}
	return &Image{Layers: []string{dir}, Mutable: true}, nil
}

func (c library) find(ctx context.Context, ref imageref.Ref) (source, *manifest, error) {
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

// A library is the cache's images, as one sandbox uses them.
type library struct {
	dirs provider.Dirs
	dir  string
	// pull asks the registry what a tag means, even if that is remembered.
	pull   bool
	report func(provider.Progress)
}

// path names an entry, in a directory that exists.
func (c library) path(kind, name string) (string, error) {
	return filepath.Join(c.dir, kind, name), os.MkdirAll(filepath.Join(c.dir, kind), 0o700)
}

// exclusively runs work while no other goroutine or process does so under that name.
func (c library) exclusively(ctx context.Context, name string, work func() error) error {
	path, err := c.path("locks", name)
	if err != nil {
		return err
	}
	if err := cache.Hold(ctx, c.dirs, path); err != nil { // or a trim could let two have the lock
		return err
	}
	lock := flock.New(path)
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); err != nil {
		return err
	}
	defer lock.Close()
	return work()
}

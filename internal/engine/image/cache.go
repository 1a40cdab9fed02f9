//go:build linux

package image

import (
	"context"
	"encoding/json"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// An imageCache is the part of the cache directory that holds images, as one sandbox uses it.
type imageCache struct {
	dirs provider.Dirs
	dir  string
	// pull asks the registry what a tag means, even if that is remembered.
	pull   bool
	report func(provider.Progress)
}

// path returns the path of the entry name in the cache's directory kind, and creates that directory.
func (c imageCache) path(kind, name string) (string, error) {
	return filepath.Join(c.dir, kind, name), os.MkdirAll(filepath.Join(c.dir, kind), 0o700)
}

// withLock runs work while it holds the named lock, which excludes other goroutines and other processes.
func (c imageCache) withLock(ctx context.Context, name string, work func() error) error {
	path, err := c.path("locks", name)
	if err != nil {
		return err
	}
	if err := cache.Hold(ctx, c.dirs, path); err != nil { // or a trim could remove the file while it is locked
		return err
	}
	lock := flock.New(path)
	if _, err := lock.TryLockContext(ctx, 10*time.Millisecond); err != nil {
		return err
	}
	defer lock.Close()
	return work()
}

// saveRef records in the cache that the reference described by key stands for root.
func (c imageCache) saveRef(key string, root ocispec.Descriptor) error {
	path, err := c.path("refs", digest.FromString(key).Encoded())
	if err != nil {
		return err
	}
	data, err := json.Marshal(root)
	if err != nil {
		return err
	}
	return hostfs.WriteFile(path, data)
}

// lookUpRef returns what saveRef recorded under key. It also holds that record, even one that is yet to be written, so
// that a tag keeps its meaning for as long as a sandbox or a snapshot depends on it.
func (c imageCache) lookUpRef(ctx context.Context, key string) (root ocispec.Descriptor, known bool, _ error) {
	path := filepath.Join(c.dir, "refs", digest.FromString(key).Encoded())
	if err := cache.Hold(ctx, c.dirs, path); err != nil {
		return root, false, err
	}
	data, err := os.ReadFile(path)
	known = err == nil && json.Unmarshal(data, &root) == nil
	return root, known, nil
}

// Package built keeps the images that one namespace has built, and the results of their steps.
//
// A store is a directory:
//
//	blobs/    layers, configurations and manifests, by digest
//	layouts/  an OCI layout for each image that a name has had; their blobs are links to the above
//	names/    the image that each name has now
//	steps/    the layer that each step made, by a digest of the step's inputs
//	sizes/    the size of each such layer once it is unpacked
//
// Each file appears whole or not at all, and a name is written last. Whoever adds to a store, or starts to use an
// image, shares its lock, and a collection takes it alone.
package built

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	blobsDir, layoutsDir, namesDir, stepsDir = ocispec.ImageBlobsDir, "layouts", "names", "steps"
	lockFile, locksDir, sizesDir             = "lock", "locks", "sizes"
	// version is that of the files in namesDir, and stands for the whole store's.
	version = 1
)

// A Store is safe for concurrent use, also by several processes.
type Store struct {
	dir string
	// lent has the layout of each image from [Draft.Lend], by its name.
	lent sync.Map
}

// New returns the store in dir, which is made when it is first needed.
func New(dir string) *Store { return &Store{dir: dir} }

// A Name is a name, with the image that it has now.
type Name struct {
	Version  int                `json:"version"`
	Name     string             `json:"name"`
	Manifest ocispec.Descriptor `json:"manifest"`
	Tagged   time.Time          `json:"tagged"`
}

// fileName returns a name for a file that stands for some text.
func fileName(text string) string { return digest.FromString(text).Encoded()[:32] }

func (s *Store) namePath(name string) string { return filepath.Join(s.dir, namesDir, fileName(name)) }

// Layout returns the directory of the OCI layout for a manifest that a name has had.
func (s *Store) Layout(name string, manifest digest.Digest) string {
	if lent, ok := s.lent.Load(name); ok {
		return lent.(string)
	}
	return filepath.Join(s.dir, layoutsDir, fileName(name+"@"+string(manifest)))
}

// IsLent reports whether name is from [Draft.Lend].
func (s *Store) IsLent(name string) bool {
	_, ok := s.lent.Load(name)
	return ok
}

// BlobPath returns the path of a blob, whose digest must be valid.
func (s *Store) BlobPath(d digest.Digest) string {
	return filepath.Join(s.dir, blobsDir, d.Algorithm().String(), d.Encoded())
}

// ReadBlob decodes a blob that is JSON.
func (s *Store) ReadBlob(d digest.Digest, into any) error {
	if err := d.Validate(); err != nil {
		return err
	}
	return readJSON(s.BlobPath(d), into)
}

func readJSON(path string, into any) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return fmt.Errorf("%s is damaged: %w", path, err)
	}
	return nil
}

// Find returns the manifest of the image that a name has now or, if pin is set, has had under that digest.
func (s *Store) Find(name string, pin digest.Digest) (ocispec.Descriptor, error) {
	var found Name
	var err error
	if pin == "" {
		found, err = readName(s.namePath(name))
	} else {
		found.Manifest, err = manifestOf(s.Layout(name, pin))
	}
	if errors.Is(err, fs.ErrNotExist) {
		const format = "%w: no image has been built as %q here; `sandbox images ls` lists those that have"
		return found.Manifest, fmt.Errorf(format, provider.ErrImageNotFound, strings.TrimSuffix(name+"@"+string(pin), "@"))
	}
	return found.Manifest, err
}

func readName(path string) (found Name, _ error) {
	if err := readJSON(path, &found); err != nil {
		return found, err
	}
	if found.Version != version {
		return found, fmt.Errorf("%w: %s has version %d, and this release reads %d; upgrade",
			errors.ErrUnsupported, path, found.Version, version)
	}
	return found, nil
}

// manifestOf returns the one manifest of a layout.
func manifestOf(layout string) (ocispec.Descriptor, error) {
	var index ocispec.Index
	if err := readJSON(filepath.Join(layout, ocispec.ImageIndexFile), &index); err != nil {
		return ocispec.Descriptor{}, err
	}
	if len(index.Manifests) != 1 {
		return ocispec.Descriptor{}, fmt.Errorf("%s is damaged: it has %d images", layout, len(index.Manifests))
	}
	return index.Manifests[0], nil
}

// blobsOf returns all the blobs of an image, with its manifest.
func (s *Store) blobsOf(desc ocispec.Descriptor) ([]ocispec.Descriptor, error) {
	var manifest ocispec.Manifest
	err := s.ReadBlob(desc.Digest, &manifest)
	return append(manifest.Layers, manifest.Config, desc), err
}

// Names lists the names in order.
func (s *Store) Names() (names []Name, _ error) {
	for _, path := range s.list(namesDir) {
		found, err := readName(path)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		names = append(names, found)
	}
	slices.SortFunc(names, func(a, b Name) int { return strings.Compare(a.Name, b.Name) })
	return names, nil
}

// list returns the paths of the finished files in one of the store's directories.
func (s *Store) list(dir string) (paths []string) {
	entries, _ := os.ReadDir(filepath.Join(s.dir, dir)) // there may be none yet
	for _, entry := range entries {
		if !strings.Contains(entry.Name(), hostfs.DraftMark) {
			paths = append(paths, filepath.Join(s.dir, dir, entry.Name()))
		}
	}
	return paths
}

// Remove deletes a name. Its image stays for as long as a sandbox or a snapshot stands on it.
func (s *Store) Remove(name string) error {
	if _, err := s.Find(name, ""); errors.Is(err, provider.ErrImageNotFound) {
		return err
	}
	return os.Remove(s.namePath(name))
}

// Share runs work while nothing is collected.
func (s *Store) Share(ctx context.Context, work func() error) error {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	lock := flock.New(filepath.Join(s.dir, lockFile))
	defer lock.Close()
	if _, err := lock.TryRLockContext(ctx, 10*time.Millisecond); err != nil {
		return err
	}
	return work()
}

// Hold keeps an image for the sandbox in dirs, and returns its layout.
func (s *Store) Hold(ctx context.Context, dirs provider.Dirs, name string, manifest digest.Digest) (string, error) {
	layout := s.Layout(name, manifest)
	return layout, s.Share(ctx, func() error {
		if _, err := s.Find(name, manifest); err != nil {
			return err
		}
		return cache.Hold(ctx, dirs, layout)
	})
}

// Size returns the bytes that the store takes, and that the layers which were built here take in the cache.
func (s *Store) Size(ctx context.Context) int64 {
	total := cache.DiskUsage(ctx, s.dir)
	for _, path := range s.list(sizesDir) {
		var size int64
		_ = readJSON(path, &size) // it may have been collected meanwhile
		total += size
	}
	return total
}

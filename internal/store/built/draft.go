package built

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/specs-go"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A Draft adds to a store. Nothing is collected while it lasts, and what it has not finished goes when it ends, or
// after a crash.
type Draft struct {
	*Store
	// Dir is for temporary files.
	Dir string
}

// Write calls work with a new Draft.
func (s *Store) Write(ctx context.Context, work func(Draft) error) error {
	return s.Share(ctx, func() error {
		usualBlobs := filepath.Join(blobsDir, digest.Canonical.String())
		for _, dir := range []string{layoutsDir, namesDir, stepsDir, locksDir, sizesDir, usualBlobs} {
			if err := os.MkdirAll(filepath.Join(s.dir, dir), 0o700); err != nil {
				return err
			}
		}
		return cache.InDraft(s.dir, func(dir string) error { return work(Draft{s, dir}) })
	})
}

// PutBlob stores what write writes. If wanted is set, that must be its digest.
func (d Draft) PutBlob(
	mediaType string, wanted digest.Digest, write func(io.Writer) error,
) (ocispec.Descriptor, error) {
	desc := ocispec.Descriptor{MediaType: mediaType}
	file, err := os.CreateTemp(d.Dir, "")
	if err != nil {
		return desc, err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	digester := digest.Canonical.Digester()
	if wanted != "" {
		digester = wanted.Algorithm().Digester()
	}
	buffered := bufio.NewWriterSize(io.MultiWriter(file, digester.Hash()), 256<<10)
	if err := write(buffered); err != nil {
		return desc, err
	}
	if err := buffered.Flush(); err != nil {
		return desc, err
	}
	desc.Digest = digester.Digest()
	if desc.Size, err = file.Seek(0, io.SeekCurrent); err != nil {
		return desc, err
	}
	if wanted != "" && desc.Digest != wanted {
		return desc, fmt.Errorf("%w: blob %s does not match its digest", provider.ErrBadImage, wanted)
	}
	if d.HasBlob(desc.Digest) {
		return desc, nil
	}
	if err := file.Sync(); err != nil {
		return desc, err
	}
	if err := os.MkdirAll(filepath.Dir(d.BlobPath(desc.Digest)), 0o700); err != nil {
		return desc, err
	}
	return desc, os.Rename(file.Name(), d.BlobPath(desc.Digest))
}

// PutBytes is PutBlob for a blob in memory.
func (d Draft) PutBytes(mediaType string, data []byte) (ocispec.Descriptor, error) {
	desc := ocispec.Descriptor{MediaType: mediaType, Digest: digest.FromBytes(data), Size: int64(len(data))}
	if d.HasBlob(desc.Digest) {
		return desc, nil
	}
	return d.PutBlob(mediaType, desc.Digest, func(w io.Writer) error {
		_, err := w.Write(data)
		return err
	})
}

// NoteUnpackedSize has [Store.Size] count a layer's files, for as long as the store has its blob.
func (d Draft) NoteUnpackedSize(layer digest.Digest, size int64) error {
	return hostfs.WriteFile(filepath.Join(d.dir, sizesDir, layer.Encoded()), strconv.AppendInt(nil, size, 10))
}

// HasBlob reports whether the store has a blob, whose digest must be valid.
func (s *Store) HasBlob(d digest.Digest) bool {
	_, err := os.Stat(s.BlobPath(d))
	return err == nil
}

// writeLayout makes a layout for one manifest in a new directory. blobs is the target of its link.
func (d Draft) writeLayout(manifest ocispec.Descriptor, blobs string) (dir string, err error) {
	if dir, err = os.MkdirTemp(d.Dir, ""); err != nil {
		return "", err
	}
	index, err := json.Marshal(ocispec.Index{
		Versioned: specs.Versioned{SchemaVersion: 2}, Manifests: []ocispec.Descriptor{manifest},
	})
	if err != nil {
		return "", err
	}
	if err := os.WriteFile(filepath.Join(dir, ocispec.ImageIndexFile), index, 0o600); err != nil {
		return "", err
	}
	return dir, os.Symlink(blobs, filepath.Join(dir, blobsDir))
}

// Lend gives a manifest a name that nobody can guess, and that only this process knows, until release is called.
func (d Draft) Lend(manifest ocispec.Descriptor) (name string, release func(), _ error) {
	layout, err := d.writeLayout(manifest, filepath.Join(d.dir, blobsDir))
	if err != nil {
		return "", nil, err
	}
	name = "step-" + strings.ToLower(rand.Text())
	d.lent.Store(name, layout)
	return name, func() { d.lent.Delete(name) }, nil
}

// Tag gives a name to a manifest, all of whose blobs have been stored.
func (d Draft) Tag(name string, manifest ocispec.Descriptor) error {
	if had, err := d.Find(name, ""); err == nil && had.Digest == manifest.Digest {
		return nil
	}
	if err := d.addLayout(name, manifest); err != nil {
		return err
	}
	data, err := json.Marshal(Name{Version: version, Name: name, Manifest: manifest, Tagged: time.Now()})
	if err != nil {
		return err
	}
	return hostfs.WriteDurably(d.namePath(name), data)
}

// addLayout stores, durably, the layout by which a sandbox finds one of a name's images.
func (d Draft) addLayout(name string, manifest ocispec.Descriptor) error {
	layout, err := d.writeLayout(manifest, filepath.Join("..", "..", blobsDir))
	if err != nil {
		return err
	}
	if err := hostfs.SyncFile(filepath.Join(layout, ocispec.ImageIndexFile)); err != nil {
		return err
	}
	target := d.Layout(name, manifest.Digest)
	if err := os.Rename(layout, target); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	for _, dir := range []string{filepath.Dir(d.BlobPath(manifest.Digest)), target, filepath.Dir(target)} {
		if err := hostfs.SyncDir(dir); err != nil {
			return err
		}
	}
	return nil
}

// LockName waits until no other build of a name runs, so that builds which start together do each step once.
func (d Draft) LockName(ctx context.Context, name string) (io.Closer, error) {
	lock := flock.New(filepath.Join(d.dir, locksDir, fileName(name)))
	_, err := lock.TryLockContext(ctx, 50*time.Millisecond)
	return lock, err
}

// CopyFrom adds an image that a name has had in another store. The two share its blobs on the disk.
func (d Draft) CopyFrom(ctx context.Context, other *Store, name string, pin digest.Digest) (ocispec.Descriptor, error) {
	if manifest, err := d.Find(name, pin); err == nil {
		return manifest, nil
	}
	var manifest ocispec.Descriptor
	err := other.Share(ctx, func() (err error) {
		if manifest, err = other.Find(name, pin); err != nil {
			return err
		}
		blobs, err := other.blobsOf(manifest)
		if err != nil {
			return err
		}
		for _, blob := range blobs {
			if err := os.MkdirAll(filepath.Dir(d.BlobPath(blob.Digest)), 0o700); err != nil {
				return err
			}
			err := os.Link(other.BlobPath(blob.Digest), d.BlobPath(blob.Digest))
			if err != nil && !errors.Is(err, fs.ErrExist) {
				return err
			}
		}
		return d.addLayout(name, manifest)
	})
	return manifest, err
}

// A Step is the result of one of a build's steps.
type Step struct {
	// Layer is zero if the step changed no file. DiffID is the digest of its archive before compression.
	Layer   ocispec.Descriptor `json:"layer,omitzero"`
	DiffID  digest.Digest      `json:"diffId,omitzero"`
	Created time.Time          `json:"created"`
}

// FindStep returns what PutStep stored under key, and marks it as used.
func (d Draft) FindStep(key digest.Digest) (step Step, found bool) {
	path := filepath.Join(d.dir, stepsDir, key.Encoded())
	if readJSON(path, &step) != nil {
		return step, false
	}
	if layer := step.Layer.Digest; layer != "" && (layer.Validate() != nil || !d.HasBlob(layer)) {
		return step, false
	}
	_ = os.Chtimes(path, time.Time{}, time.Now()) // at worst the step expires early
	return step, true
}

// PutStep stores the result of a step whose inputs have the digest key.
func (d Draft) PutStep(key digest.Digest, step Step) error {
	data, err := json.Marshal(step)
	if err != nil {
		return err
	}
	return hostfs.WriteFile(filepath.Join(d.dir, stepsDir, key.Encoded()), data)
}

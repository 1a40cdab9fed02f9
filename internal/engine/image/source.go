//go:build linux

package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"

	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A source is a directory of blobs, laid out as OCI and containerd both do.
type source struct {
	dir string
	// fetch brings a blob into dir.
	fetch func(context.Context, ocispec.Descriptor) error
	// commit is called once the whole image has been unpacked.
	commit func() error
}

func localSource(dir string) source {
	return source{dir, func(context.Context, ocispec.Descriptor) error { return nil }, func() error { return nil }}
}

// sourceFor gives each registry and archive its own blobs, so that an image
// gets only what its origin has supplied, whatever digests it knows.
func (c library) sourceFor(origin string) source {
	return localSource(filepath.Join(c.dir, "origins", digest.FromString(origin).Encoded()))
}

func (s source) path(d digest.Digest) string {
	return filepath.Join(s.dir, ocispec.ImageBlobsDir, d.Algorithm().String(), d.Encoded())
}

func (s source) open(desc ocispec.Descriptor) (*os.File, error) {
	file, err := openRegular(s.path(desc.Digest))
	if err != nil {
		return nil, bad("blob %s: %w; build or copy the image again", desc.Digest, fileops.Cause(err))
	}
	if info, err := file.Stat(); err == nil && info.Size() != desc.Size {
		file.Close()
		return nil, bad("blob %s has %d bytes, and is said to have %d; build or copy the image again", desc.Digest, info.Size(), desc.Size)
	}
	return file, nil
}

func openRegular(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fileops.ErrNotRegular
	}
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// open returns where an image's blobs are, and the one at its top.
func (c library) open(ctx context.Context, ref imageref.Ref) (source, ocispec.Descriptor, error) {
	switch ref.Kind {
	case imageref.Layout:
		return openLayout(ref)
	case imageref.Archive:
		return c.openArchive(ctx, ref.Path)
	default:
		return c.openRegistry(ctx, ref.Name)
	}
}

func openLayout(ref imageref.Ref) (src source, root ocispec.Descriptor, err error) {
	layout := ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion}
	if err := readLayoutFile(ref.Path, ocispec.ImageLayoutFile, &layout); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return src, root, err
	}
	if !strings.HasPrefix(layout.Version, "1.") {
		return src, root, bad("%w: its layout has version %.20q, and this version reads %s; upgrade", errors.ErrUnsupported, layout.Version, ocispec.ImageLayoutVersion)
	}
	var index ocispec.Index
	err = readLayoutFile(ref.Path, ocispec.ImageIndexFile, &index)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: there is no %s; for a root filesystem use dir:DIR", provider.ErrImageNotFound, ocispec.ImageIndexFile)
	}
	if err == nil {
		err = checkSchema(index.SchemaVersion)
	}
	if err != nil {
		return src, root, err
	}
	root, err = pickTag(index.Manifests, ref.Tag, "name one as oci:DIR:TAG")
	return localSource(ref.Path), root, err
}

func readLayoutFile(dir, name string, into any) error {
	file, err := openRegular(filepath.Join(dir, name))
	if err != nil {
		return err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxDocument+1))
	if err != nil {
		return err
	}
	if len(data) > maxDocument {
		return documentTooLarge(name)
	}
	return decode(name, data, into)
}

func (c library) openArchive(ctx context.Context, path string) (src source, root ocispec.Descriptor, err error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(path, &stat); err != nil {
		return src, root, bad("%w", err)
	}
	src = c.sourceFor(path)
	// What has been trimmed from the cache is imported again.
	into, importing := store{source: src, dirs: c.dirs}, new(sync.Mutex)
	importAll := func(ctx context.Context) (root ocispec.Descriptor, err error) {
		file, err := openRegular(path)
		if err != nil {
			return root, bad("%w", err)
		}
		defer file.Close()
		err = draft.In(c.dirs.Cache, func(drafts string) error {
			into.drafts = drafts
			progress := c.meter(ctx, file, provider.Progress{Action: "download", Item: filepath.Base(path), Total: stat.Size})
			root, err = importArchive(ctx, into, progress)
			return progress.finish(err)
		})
		if err != nil {
			err = c.blame(ctx, err, "the archive", "make it with `docker save`")
		}
		return root, err
	}
	src.fetch = func(ctx context.Context, desc ocispec.Descriptor) error {
		importing.Lock()
		defer importing.Unlock()
		err := cache.Hold(ctx, c.dirs, src.path(desc.Digest))
		if err == nil && !exists(src.path(desc.Digest)) {
			_, err = importAll(ctx)
		}
		return err
	}
	key := fmt.Sprint("archive ", path, stat.Ino, stat.Size, stat.Mtim, stat.Ctim)
	if root, known, err := c.recall(ctx, key); known || err != nil {
		return src, root, err
	}
	if root, err = importAll(ctx); err != nil {
		return src, root, err
	}
	var index ocispec.Index
	if err := readDocument(ctx, src, root, &index); err != nil {
		return src, root, err
	}
	root, err = pickTag(index.Manifests, "", "save one by itself")
	src.commit = func() error { return c.remember(key, root) }
	return src, root, err
}

func importArchive(ctx context.Context, into store, r io.Reader) (ocispec.Descriptor, error) {
	plain, err := compression.DecompressStream(r)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	defer plain.Close()
	return archive.ImportIndex(ctx, into, &allowance{plain, maxImageSize})
}

func (c library) remember(key string, root ocispec.Descriptor) error {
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

// recall also holds what is, or will be, remembered under key, so that a tag keeps
// its meaning for as long as a sandbox or a snapshot depends on it.
func (c library) recall(ctx context.Context, key string) (root ocispec.Descriptor, known bool, _ error) {
	path := filepath.Join(c.dir, "refs", digest.FromString(key).Encoded())
	if err := cache.Hold(ctx, c.dirs, path); err != nil {
		return root, false, err
	}
	data, err := os.ReadFile(path)
	known = err == nil && json.Unmarshal(data, &root) == nil
	return root, known, nil
}

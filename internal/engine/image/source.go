//go:build linux

package image

import (
	"context"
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

// localSource returns the source for a directory that has all its blobs already.
func localSource(dir string) source {
	return source{
		dir:    dir,
		fetch:  func(context.Context, ocispec.Descriptor) error { return nil },
		commit: func() error { return nil },
	}
}

// sourceFor returns the cache's source for one registry or archive. Each origin has its own blobs, so that an image
// gets only what its origin has supplied, whatever digests it knows.
func (c imageCache) sourceFor(origin string) source {
	return localSource(filepath.Join(c.dir, "origins", digest.FromString(origin).Encoded()))
}

// path returns the path of the blob with the digest d.
func (s source) path(d digest.Digest) string {
	return filepath.Join(s.dir, ocispec.ImageBlobsDir, d.Algorithm().String(), d.Encoded())
}

// open opens a blob, and checks its size.
func (s source) open(desc ocispec.Descriptor) (*os.File, error) {
	file, err := openRegular(s.path(desc.Digest))
	if err != nil {
		return nil, badImage("blob %s: %w; build or copy the image again", desc.Digest, fileops.Cause(err))
	}
	if info, err := file.Stat(); err == nil && info.Size() != desc.Size {
		file.Close()
		return nil, badImage("blob %s has %d bytes, and is said to have %d; build or copy the image again",
			desc.Digest, info.Size(), desc.Size)
	}
	return file, nil
}

// openRegular opens path for reading, and refuses anything but a regular file. It does not block on a FIFO.
func openRegular(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fileops.ErrNotRegular
	}
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// open returns the source of an image's blobs, and the descriptor of its top index or manifest.
func (c imageCache) open(ctx context.Context, ref imageref.Ref) (source, ocispec.Descriptor, error) {
	switch ref.Kind {
	case imageref.Layout:
		return openLayout(ref)
	case imageref.Archive:
		return c.openArchive(ctx, ref.Path)
	default:
		return c.openRegistry(ctx, ref.Name)
	}
}

// openLayout is open for an OCI layout.
func openLayout(ref imageref.Ref) (src source, root ocispec.Descriptor, err error) {
	layout := ocispec.ImageLayout{Version: ocispec.ImageLayoutVersion}
	err = readLayoutFile(ref.Path, ocispec.ImageLayoutFile, &layout)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return src, root, err
	}
	if !strings.HasPrefix(layout.Version, "1.") {
		return src, root, badImage("%w: the layout has version %.20q, and this version reads %s; upgrade",
			errors.ErrUnsupported, layout.Version, ocispec.ImageLayoutVersion)
	}
	var index ocispec.Index
	err = readLayoutFile(ref.Path, ocispec.ImageIndexFile, &index)
	if errors.Is(err, fs.ErrNotExist) {
		return src, root, fmt.Errorf("%w: there is no %s; for a root filesystem use dir:DIR",
			provider.ErrImageNotFound, ocispec.ImageIndexFile)
	}
	if err != nil {
		return src, root, err
	}
	if err := checkSchema(index.SchemaVersion); err != nil {
		return src, root, err
	}
	root, err = pickTag(index.Manifests, ref.Tag, "name one as oci:DIR:TAG")
	// Layouts that share their blobs by a link are one source, so that each blob is checked once.
	dir := ref.Path
	blobs, linkErr := hostfs.Resolve(filepath.Join(dir, ocispec.ImageBlobsDir))
	if linkErr == nil && filepath.Base(blobs) == ocispec.ImageBlobsDir {
		dir = filepath.Dir(blobs)
	}
	return localSource(dir), root, err
}

// readLayoutFile decodes the JSON file name at the top of the layout in dir.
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
	return parseJSON(name, data, into)
}

// openArchive is open for the output of `docker save`. It imports the archive into the cache, unless an earlier call
// did so and the file has not changed since.
func (c imageCache) openArchive(ctx context.Context, path string) (src source, root ocispec.Descriptor, err error) {
	var stat syscall.Stat_t
	if err := syscall.Stat(path, &stat); err != nil {
		return src, root, badImage("%w", err)
	}
	src = c.sourceFor(path)
	// What has been trimmed from the cache is imported again.
	into := store{source: src, dirs: c.dirs}
	var importMu sync.Mutex // lets one fetch at a time import the archive
	importAll := func(ctx context.Context) (root ocispec.Descriptor, err error) {
		file, err := openRegular(path)
		if err != nil {
			return root, badImage("%w", err)
		}
		defer file.Close()
		err = cache.InDraft(c.dirs.Cache, func(drafts string) error {
			into.drafts = drafts
			step := provider.Progress{Action: "download", Item: filepath.Base(path), Total: stat.Size}
			progress := c.progressReader(ctx, file, step)
			root, err = importArchive(ctx, into, progress)
			return progress.finish(err)
		})
		if err != nil {
			err = c.explainUnpackError(ctx, err, "the archive", "make it with `docker save`")
		}
		return root, err
	}
	src.fetch = func(ctx context.Context, desc ocispec.Descriptor) error {
		importMu.Lock()
		defer importMu.Unlock()
		if err := cache.Hold(ctx, c.dirs, src.path(desc.Digest)); err != nil {
			return err
		}
		if exists(src.path(desc.Digest)) {
			return nil
		}
		_, err := importAll(ctx)
		return err
	}
	key := fmt.Sprint("archive ", path, stat.Ino, stat.Size, stat.Mtim, stat.Ctim)
	if root, known, err := c.lookUpRef(ctx, key); known || err != nil {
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
	src.commit = func() error { return c.saveRef(key, root) }
	return src, root, err
}

// importArchive copies the blobs of an archive, which may be compressed, to the store into, and returns its index.
func importArchive(ctx context.Context, into store, r io.Reader) (ocispec.Descriptor, error) {
	plain, err := compression.DecompressStream(r)
	if err != nil {
		return ocispec.Descriptor{}, err
	}
	defer plain.Close()
	return archive.ImportIndex(ctx, into, &sizeLimiter{plain, maxImageSize})
}

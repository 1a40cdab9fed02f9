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
	"slices"
	"strings"
	"sync"
	"syscall"

	"github.com/containerd/containerd/v2/core/images"
	"github.com/containerd/containerd/v2/core/images/archive"
	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/cache"
	"github.com/sandbox/sandbox/internal/draft"
	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/imageref"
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
	return file, nil
}

func openRegular(path string) (*os.File, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fileops.ErrNotRegular
	}
	return os.OpenFile(path, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// open returns where an image's blobs are, and the one at its top.
func (c library) open(ctx context.Context, ref imageref.Ref, pull bool) (source, ocispec.Descriptor, error) {
	switch ref.Kind {
	case imageref.Layout:
		return openLayout(ref)
	case imageref.Archive:
		return c.openArchive(ctx, ref.Path)
	default:
		return c.openRegistry(ctx, ref.Name, pull)
	}
}

func openLayout(ref imageref.Ref) (src source, root ocispec.Descriptor, err error) {
	file, err := openRegular(filepath.Join(ref.Path, ocispec.ImageIndexFile))
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: there is no %s; for a root filesystem use dir:DIR", provider.ErrImageNotFound, ocispec.ImageIndexFile)
	}
	if err != nil {
		return src, root, err
	}
	defer file.Close()
	data, err := io.ReadAll(io.LimitReader(file, maxDocument))
	if err != nil {
		return src, root, err
	}
	var index ocispec.Index
	if err := decode(ocispec.ImageIndexFile, data, &index); err != nil {
		return src, root, err
	}
	root, err = pickTag(index.Manifests, ref.Tag, "name one as oci:DIR:TAG")
	return localSource(ref.Path), root, err
}

// pickTag chooses from the top of a layout. Without a tag, there must be one
// image, though it may have several names or platforms.
func pickTag(choices []ocispec.Descriptor, tag, remedy string) (ocispec.Descriptor, error) {
	var tags []string
	var matching []ocispec.Descriptor
	distinct := map[digest.Digest]bool{}
	for _, choice := range choices {
		name := choice.Annotations[ocispec.AnnotationRefName]
		tags = append(tags, name)
		if tag == "" || tag == name || tag == choice.Annotations[images.AnnotationImageName] {
			matching = append(matching, choice)
			if choice.Platform == nil || thisPlatform.Match(*choice.Platform) {
				distinct[choice.Digest] = true
			}
		}
	}
	slices.Sort(tags)
	tags = slices.Compact(tags)
	switch known := strings.Join(tags, ", "); {
	case len(matching) == 0:
		return ocispec.Descriptor{}, fmt.Errorf("%w: its tags are %.500q", provider.ErrImageNotFound, known)
	case tag == "" && len(distinct) > 1 && len(tags) > 1:
		return ocispec.Descriptor{}, bad("it holds several images, tagged %.500q; %s", known, remedy)
	}
	return pickPlatform(matching)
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
	if root, known := c.recall(key); known {
		return src, root, nil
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
		return ocispec.Descriptor{}, bad("%w", err)
	}
	defer plain.Close()
	root, err := archive.ImportIndex(ctx, into, io.LimitReader(plain, maxImageSize))
	if err != nil {
		return root, bad("%w; make the archive with `docker save`", err)
	}
	return root, nil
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

func (c library) recall(key string) (root ocispec.Descriptor, known bool) {
	data, err := os.ReadFile(filepath.Join(c.dir, "refs", digest.FromString(key).Encoded()))
	known = err == nil && json.Unmarshal(data, &root) == nil
	return root, known
}

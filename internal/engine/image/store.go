//go:build linux

package image

import (
	"context"
	"os"
	"path/filepath"

	"github.com/containerd/containerd/v2/core/content"
	"github.com/containerd/containerd/v2/plugins/content/local"
	"github.com/containerd/errdefs"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/provider"
)

// A store is as much of a [content.Store] as fetching and importing use.
// Containerd's own is not safe across processes, and logs to standard error.
type store struct {
	content.Store
	source
	dirs provider.Dirs
	// drafts holds blobs until they are whole.
	drafts string
}

// Walk lists nothing, since no blob has labels to search by.
func (s store) Walk(context.Context, content.WalkFunc, ...string) error { return nil }

func (s store) ReaderAt(_ context.Context, desc ocispec.Descriptor) (content.ReaderAt, error) {
	if err := checkDigest(desc.Digest); err != nil {
		return nil, err
	}
	return local.OpenReader(s.path(desc.Digest))
}

func (s store) Writer(_ context.Context, opts ...content.WriterOpt) (content.Writer, error) {
	var asked content.WriterOpts
	for _, opt := range opts {
		if err := opt(&asked); err != nil {
			return nil, err
		}
	}
	algorithm := digest.Canonical
	if asked.Desc.Digest != "" {
		algorithm = asked.Desc.Digest.Algorithm()
	}
	file, err := os.CreateTemp(s.drafts, "")
	return &blobWriter{file, algorithm.Digester(), s}, err
}

// A blobWriter is a [content.Writer] that writes one blob as a draft.
type blobWriter struct {
	file     *os.File
	digester digest.Digester
	into     store
}

func (w *blobWriter) Write(p []byte) (int, error) {
	w.digester.Hash().Write(p)
	return w.file.Write(p)
}

func (w *blobWriter) Digest() digest.Digest           { return w.digester.Digest() }
func (w *blobWriter) Close() error                    { return w.file.Close() }
func (w *blobWriter) Status() (content.Status, error) { return content.Status{}, nil }
func (w *blobWriter) Truncate(int64) error            { return errdefs.ErrNotImplemented }

// Commit checks the blob's digest, and moves the blob into the store.
func (w *blobWriter) Commit(ctx context.Context, _ int64, expected digest.Digest, _ ...content.Opt) error {
	if expected != "" && expected != w.Digest() {
		return errdefs.ErrFailedPrecondition
	}
	path := w.into.path(w.Digest())
	if err := cache.Hold(ctx, w.into.dirs, path); err != nil {
		return err
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return err
	}
	if err := w.file.Sync(); err != nil {
		return err
	}
	return os.Rename(w.file.Name(), path)
}

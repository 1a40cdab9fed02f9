package build

import (
	"cmp"
	"context"
	"io"
	"io/fs"
	"os"
	"runtime"
	"strings"
	"syscall"
	"time"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/engine/imageref"
)

// This file has all that a build needs of package image, which is for Linux alone.

// importImage copies an image's layers into the store. If id is set, the image must have that one.
func (s *session) importImage(ctx context.Context, ref imageref.Ref, pull bool, id string) (img draftImage, _ error) {
	cfg := s.providerConfig(ref, pull)
	cfg.ImageID = id
	err := image.WithParts(ctx, cfg, func(parts image.Parts) error {
		img = draftImage{DockerOCIImage: parts.Config}
		copies, ctx := errgroup.WithContext(ctx)
		copies.SetLimit(3)
		for i, layer := range parts.Layers {
			desc := ocispec.Descriptor{MediaType: ociType(layer), Digest: layer.Digest, Size: layer.Size}
			img.layers = append(img.layers, desc)
			// An image gets no layer of another's just by knowing its digest.
			if !s.store.HasBlob(layer.Digest) || ref.Kind != imageref.Built && !parts.IsProven(i) {
				copies.Go(func() error { return s.importLayer(ctx, parts, i) })
			}
		}
		return copies.Wait()
	})
	img.Architecture = cmp.Or(img.Architecture, runtime.GOARCH)
	img.RootFS.Type = "layers"
	return img, err
}

func (s *session) importLayer(ctx context.Context, parts image.Parts, i int) error {
	layer := parts.Layers[i]
	blob, err := parts.Open(ctx, layer)
	if err != nil {
		return err
	}
	defer blob.Close()
	_, err = s.store.PutBlob(layer.MediaType, layer.Digest, func(w io.Writer) error {
		_, err := io.Copy(w, blob)
		return err
	})
	if err != nil {
		return err
	}
	return parts.Prove(i)
}

// ociType returns the media type that a layer has in an OCI manifest.
func ociType(layer ocispec.Descriptor) string {
	switch {
	case strings.HasSuffix(layer.MediaType, "gzip"):
		return ocispec.MediaTypeImageLayerGzip
	case strings.HasSuffix(layer.MediaType, "zstd"):
		return ocispec.MediaTypeImageLayerZstd
	}
	return ocispec.MediaTypeImageLayer
}

// unpack puts an image's layers in the cache, and returns its files.
func (s *session) unpack(ctx context.Context, ref imageref.Ref, pull bool) (files, error) {
	img, err := image.Prepare(ctx, s.providerConfig(ref, pull))
	if err != nil {
		return nil, err
	}
	return imageFiles{image.View{Layers: img.Layers}}, nil
}

// imageFiles are the files of an image.
type imageFiles struct{ view image.View }

func (f imageFiles) list(dir string) ([]string, error)  { return f.view.List(dir) }
func (f imageFiles) open(name string) (*os.File, error) { return f.view.Open(name) }

func (f imageFiles) lstat(name string) (file, error) {
	if name == "." {
		return newDir(), nil
	}
	info, entry, err := f.view.Lstat(name)
	return file{entry, info}, err
}

func (s *session) push(ctx context.Context, ref imageref.Ref, target string) (string, error) {
	return image.Push(ctx, s.providerConfig(ref, false), target)
}

// changeStamp returns a file's number, and when anything about it last changed.
func changeStamp(info fs.FileInfo) (inode uint64, changed time.Time) {
	stat := info.Sys().(*syscall.Stat_t)
	return stat.Ino, time.Unix(stat.Ctim.Unix())
}

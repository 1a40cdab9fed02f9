//go:build linux

package image

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/containerd/containerd/v2/pkg/archive/compression"
	"github.com/opencontainers/go-digest"
	"github.com/opencontainers/image-spec/identity"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	// maxImageSize bounds an image, both as it is downloaded and as it is unpacked.
	maxImageSize = 64 << 30
	// maxDownloads is how many layers are fetched at once.
	maxDownloads = 3

	// unpackerVersion is raised when the unpacker would make another tree of some layer, so
	// that those in caches are made again. It is no part of an image's id.
	// rootlessUnpackerVersion takes its place without root.
	unpackerVersion, rootlessUnpackerVersion = 1, 2

	// A layer's directory in the cache has its files in treeDir, and its layerInfo in layerInfoFile.
	treeDir       = "fs"
	layerInfoFile = "layer.json"
)

// layerInfo is what unpacking found out about a layer.
type layerInfo struct {
	Size int64 `json:"size"`
	// HidesAll is set by an opaque marker at the root, which overlayfs ignores.
	HidesAll bool     `json:"hidesAll,omitzero"`
	Caveats  []string `json:"caveats,omitzero"`
}

// unpackLayers unpacks the layers that are missing, and adds them all to img. A layer
// is cached under its chain id, since it takes owners and modes from those below.
func (c imageCache) unpackLayers(ctx context.Context, src source, m *manifest, img *Image) error {
	diffs := m.config.RootFS.DiffIDs
	chain := identity.ChainIDs(slices.Clone(diffs))

	var dirs, markers []string
	for i, id := range chain {
		dirs = append(dirs, c.layerDir(id))
		markers = append(markers, c.verifiedMarker(src, m.Layers[i], diffs[i]))
	}
	if err := cache.Hold(ctx, c.dirs, slices.Concat(dirs, markers)...); err != nil {
		return err
	}

	downloads, downloading := errgroup.WithContext(ctx)
	downloads.SetLimit(maxDownloads)
	for i, desc := range m.Layers {
		if !exists(markers[i]) || !exists(dirs[i]) {
			downloads.Go(func() error { return src.fetch(downloading, desc) })
		}
	}
	if err := downloads.Wait(); err != nil {
		return err
	}

	room := int64(maxImageSize)
	plain := &sizeLimiter{left: maxImageSize}
	for i, desc := range m.Layers {
		dir, unpacked, err := c.cachedLayer(ctx, chain[i], func(tree string) (layerInfo, error) {
			u := &unpacker{dir: tree, below: img.Layers, room: room}
			err := c.readLayer(ctx, src, desc, diffs[i], plain, u.unpack)
			return u.info, err
		})
		if err != nil {
			return err
		}
		if !exists(markers[i]) { // another source supplied the cached layer, so this one's blob must still be checked
			discard := func(context.Context, io.Reader) error { return nil }
			if err := c.readLayer(ctx, src, desc, diffs[i], plain, discard); err != nil {
				return err
			}
		}
		if unpacked.HidesAll {
			img.Layers = nil
		}
		img.Layers = slices.Insert(img.Layers, 0, dir)
		img.Caveats = append(img.Caveats, unpacked.Caveats...)
		room -= unpacked.Size
	}
	slices.Sort(img.Caveats)
	img.Caveats = slices.Compact(img.Caveats)
	return nil
}

// verifiedMarker returns the path of a file that exists once src has supplied a layer's blob with the right digests.
// Without that check, an image could use another source's cached layer just by knowing its digest.
func (c imageCache) verifiedMarker(src source, desc ocispec.Descriptor, diff digest.Digest) string {
	return filepath.Join(c.dir, "proofs", digest.FromString(fmt.Sprintln(src.dir, desc.Digest, diff)).Encoded())
}

// exists reports whether there is a file at path.
func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// layerDir returns the directory in which the layer with the chain id id is cached.
func (c imageCache) layerDir(id digest.Digest) string {
	version := unpackerVersion
	if !hostfs.Privileged() {
		version = rootlessUnpackerVersion
	}
	return filepath.Join(c.dir, "layers", fmt.Sprint(version, "-", id.Encoded()))
}

// cachedLayer returns the files and the layerInfo of the layer that is cached under id. If there is none, it has fill
// make the files. The caller must hold the layer's directory in the cache.
func (c imageCache) cachedLayer(
	ctx context.Context, id digest.Digest, fill func(tree string) (layerInfo, error),
) (tree string, info layerInfo, err error) {
	dir := c.layerDir(id)
	tree = filepath.Join(dir, treeDir)
	if info, err = readLayerInfo(dir); err == nil {
		return tree, info, nil
	}
	err = c.withLock(ctx, "layer-"+id.Encoded(), func() (err error) {
		if info, err = readLayerInfo(dir); err == nil {
			return nil // another process was first
		}
		err = cache.InDraft(c.dirs.Cache, func(drafts string) error {
			return publish(dir, filepath.Join(drafts, "layer"), fill)
		})
		if err != nil {
			return err
		}
		info, err = readLayerInfo(dir)
		return err
	})
	return tree, info, err
}

// readLayerInfo reads the layerInfoFile of the cached layer in dir.
func readLayerInfo(dir string) (info layerInfo, _ error) {
	data, err := os.ReadFile(filepath.Join(dir, layerInfoFile))
	if err != nil {
		return info, err
	}
	err = json.Unmarshal(data, &info)
	return info, err
}

// publish has fill make a layer in the directory draft, and renames that to dir once it is complete and synced.
func publish(dir, draft string, fill func(tree string) (layerInfo, error)) error {
	if err := os.MkdirAll(filepath.Dir(dir), 0o700); err != nil {
		return err
	}
	if err := hostfs.RemoveAll(dir); err != nil {
		return err
	}
	tree := filepath.Join(draft, treeDir)
	if err := os.MkdirAll(tree, 0o700); err != nil {
		return err
	}
	if err := os.Chmod(tree, 0o755); err != nil {
		return err
	}
	unpacked, err := fill(tree)
	if err != nil {
		return err
	}
	data, err := json.Marshal(unpacked)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(draft, layerInfoFile), data, 0o600); err != nil {
		return err
	}
	// Nothing checks the files again, so a power cut must not leave them empty.
	if err := hostfs.SyncTree(draft); err != nil {
		return err
	}
	return os.Rename(draft, dir)
}

// A consumer reads a layer's tar archive.
type consumer func(context.Context, io.Reader) error

// readLayer passes a layer's archive to consume, and checks both of its digests.
func (c imageCache) readLayer(
	ctx context.Context, src source, desc ocispec.Descriptor, diff digest.Digest, plain *sizeLimiter, consume consumer,
) error {
	blob, err := src.open(desc)
	if err != nil {
		return err
	}
	defer blob.Close()
	found, err := desc.Digest.Algorithm().FromReader(c.progressReader(ctx, blob, provider.Progress{}))
	if err != nil {
		return err
	}
	if found != desc.Digest {
		return corrupt(desc)
	}
	if _, err := blob.Seek(0, io.SeekStart); err != nil {
		return err
	}
	step := provider.Progress{Action: "unpack", Item: shortName(desc), Total: desc.Size}
	progress := c.progressReader(ctx, blob, step)
	if err := progress.finish(decompress(ctx, progress, diff, plain, consume)); err != nil {
		return c.explainUnpackError(ctx, err, "layer "+desc.Digest.String(), "build the image again")
	}
	marker := c.verifiedMarker(src, desc, diff)
	if err := os.MkdirAll(filepath.Dir(marker), 0o700); err != nil {
		return err
	}
	return os.WriteFile(marker, nil, 0o600)
}

// decompress passes the decompressed contents of r to consume, through plain, and checks them against diff.
func decompress(ctx context.Context, r io.Reader, diff digest.Digest, plain *sizeLimiter, consume consumer) error {
	decompressed, err := compression.DecompressStream(r)
	if err != nil {
		return err
	}
	defer decompressed.Close()
	plain.r = decompressed
	verifier := diff.Verifier()
	stream := io.TeeReader(plain, verifier)
	if err := consume(ctx, stream); err != nil {
		return err
	}
	if _, err := io.Copy(io.Discard, stream); err != nil { // the padding counts towards the digest
		return err
	}
	if !verifier.Verified() {
		return errors.New("the layer's contents do not match the digest in the image's configuration")
	}
	return nil
}

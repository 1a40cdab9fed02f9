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
	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxImageSize = 64 << 30
	maxDownloads = 3

	// recipe is raised when the unpacker would make another tree of some layer, so
	// that those in caches are made again. It is no part of an image's id.
	recipe = 1

	treeDir   = "fs"
	factsFile = "layer.json"
)

// facts are what unpacking learned about a layer.
type facts struct {
	Size int64 `json:"size"`
	// HidesAll is set by an opaque marker at the root, which overlayfs ignores.
	HidesAll bool     `json:"hidesAll,omitzero"`
	Caveats  []string `json:"caveats,omitzero"`
}

// stack unpacks the layers that are missing, and adds them all to img. A layer
// is cached under its chain id, since it takes owners and modes from those below.
func (c library) stack(ctx context.Context, src source, m *manifest, img *Image) error {
	diffs := m.config.RootFS.DiffIDs
	chain := identity.ChainIDs(slices.Clone(diffs))

	var dirs, proofs []string
	for i, id := range chain {
		dirs, proofs = append(dirs, c.layerDir(id)), append(proofs, c.proof(src, m.Layers[i], diffs[i]))
	}
	if err := cache.Hold(ctx, c.dirs, slices.Concat(dirs, proofs)...); err != nil {
		return err
	}

	downloads, downloading := errgroup.WithContext(ctx)
	downloads.SetLimit(maxDownloads)
	for i, desc := range m.Layers {
		if !exists(proofs[i]) || !exists(dirs[i]) {
			downloads.Go(func() error { return src.fetch(downloading, desc) })
		}
	}
	if err := downloads.Wait(); err != nil {
		return err
	}

	room, plain := int64(maxImageSize), &allowance{left: maxImageSize}
	for i, desc := range m.Layers {
		dir, learned, err := c.once(ctx, chain[i], func(tree string) (facts, error) {
			u := &unpacker{dir: tree, below: img.Layers, room: room}
			err := c.readLayer(ctx, src, desc, diffs[i], plain, u.unpack)
			return u.facts, err
		})
		if err == nil && !exists(proofs[i]) {
			err = c.readLayer(ctx, src, desc, diffs[i], plain, func(context.Context, io.Reader) error { return nil })
		}
		if err != nil {
			return err
		}
		if learned.HidesAll {
			img.Layers = nil
		}
		img.Layers = slices.Insert(img.Layers, 0, dir)
		img.Caveats = append(img.Caveats, learned.Caveats...)
		room -= learned.Size
	}
	slices.Sort(img.Caveats)
	img.Caveats = slices.Compact(img.Caveats)
	return nil
}

// proof is a file that exists once a source has shown that it has a layer.
func (c library) proof(src source, desc ocispec.Descriptor, diff digest.Digest) string {
	return filepath.Join(c.dir, "proofs", digest.FromString(fmt.Sprintln(src.dir, desc.Digest, diff)).Encoded())
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

func (c library) layerDir(id digest.Digest) string {
	return filepath.Join(c.dir, "layers", fmt.Sprint(recipe, "-", id.Encoded()))
}

// once returns the tree that is cached under id, which must be held, and has fill make it if there is none.
func (c library) once(ctx context.Context, id digest.Digest, fill func(tree string) (facts, error)) (string, facts, error) {
	var learned facts
	var err error
	dir := c.layerDir(id)
	load := func() error {
		data, err := os.ReadFile(filepath.Join(dir, factsFile))
		if err != nil {
			return err
		}
		return json.Unmarshal(data, &learned)
	}
	if load() != nil {
		err = c.exclusively(ctx, "layer-"+id.Encoded(), func() error {
			if load() == nil {
				return nil
			}
			if err := draft.In(c.dirs.Cache, func(drafts string) error { return publish(dir, filepath.Join(drafts, "layer"), fill) }); err != nil {
				return err
			}
			return load()
		})
	}
	return filepath.Join(dir, treeDir), learned, err
}

func publish(dir, draft string, fill func(tree string) (facts, error)) error {
	if err := errors.Join(os.MkdirAll(filepath.Dir(dir), 0o700), hostfs.RemoveAll(dir)); err != nil {
		return err
	}
	tree := filepath.Join(draft, treeDir)
	if err := errors.Join(os.MkdirAll(tree, 0o700), os.Chmod(tree, 0o755)); err != nil {
		return err
	}
	learned, err := fill(tree)
	if err != nil {
		return err
	}
	data, err := json.Marshal(learned)
	if err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(draft, factsFile), data, 0o600); err != nil {
		return err
	}
	// Nothing checks the files again, so a power cut must not leave them empty.
	if err := hostfs.SyncTree(draft); err != nil {
		return err
	}
	return os.Rename(draft, dir)
}

type consumer func(context.Context, io.Reader) error

// readLayer passes a layer's archive to consume, and checks both of its digests.
func (c library) readLayer(ctx context.Context, src source, desc ocispec.Descriptor, diff digest.Digest, plain *allowance, consume consumer) error {
	blob, err := src.open(desc)
	if err != nil {
		return err
	}
	defer blob.Close()
	if found, err := desc.Digest.Algorithm().FromReader(c.meter(ctx, blob, provider.Progress{})); err != nil {
		return err
	} else if found != desc.Digest {
		return corrupt(desc)
	}
	if _, err := blob.Seek(0, io.SeekStart); err != nil {
		return err
	}
	progress := c.meter(ctx, blob, provider.Progress{Action: "unpack", Item: shortName(desc), Total: desc.Size})
	if err := progress.finish(decompress(ctx, progress, diff, plain, consume)); err != nil {
		return c.blame(ctx, err, "layer "+desc.Digest.String(), "build the image again")
	}
	proof := c.proof(src, desc, diff)
	return errors.Join(os.MkdirAll(filepath.Dir(proof), 0o700), os.WriteFile(proof, nil, 0o600))
}

func decompress(ctx context.Context, r io.Reader, diff digest.Digest, plain *allowance, consume consumer) error {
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
		return errors.New("its contents do not match the digest in the image's configuration")
	}
	return nil
}

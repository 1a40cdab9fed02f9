package catalog

import (
	"context"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"

	"github.com/sandbox/sandbox/internal/store/sealed"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// HasChunkedMemory reports whether the snapshot has memory that [Tx.OpenMemory] can open. In version 1, each part of the
// memory is one stream instead.
func (m Manifest) HasChunkedMemory() bool {
	return m.Memory != nil && m.Version >= chunkedMemoryVersion
}

// OpenMemory opens the chunked memory of a snapshot. The image must be closed.
func (t *Tx) OpenMemory(ctx context.Context, s Snapshot, secrets Secrets) (*sealed.Image, error) {
	image, err := t.openLocalMemory(ctx, s, secrets)
	if err != nil {
		return nil, err
	}
	missing := image.Missing()
	if len(missing) == 0 {
		return image, nil
	}
	remote, err := t.bucketFor(s)
	if err != nil {
		image.Close()
		return nil, err
	}
	image.Source = t.newArrival(ctx, s.ID, remote, missing)
	return image, nil
}

// openLocalMemory is OpenMemory for the segments that the store has.
func (t *Tx) openLocalMemory(ctx context.Context, s Snapshot, secrets Secrets) (*sealed.Image, error) {
	key, err := parseKey(secrets.Key)
	if err != nil {
		return nil, err
	}
	return sealed.Open(ctx, t.Forest, s.Memory.Sealed, key)
}

// FindMemory opens the first of the snapshots ids that is there and has chunked memory, or returns nil. It fetches
// nothing.
func (t *Tx) FindMemory(ctx context.Context, ids ...string) *sealed.Image {
	for _, id := range ids {
		if !IsID(id) {
			continue
		}
		s, err := t.Load(id)
		if err != nil || !s.HasChunkedMemory() {
			continue
		}
		secrets, err := t.SecretsOf(s)
		if err != nil {
			continue
		}
		if image, err := t.openLocalMemory(ctx, s, secrets); err == nil {
			return image
		}
	}
	return nil
}

// Unseal writes the tree in one part of a memory snapshot to w. It writes nothing if the snapshot has no such part.
func (t *Tx) Unseal(ctx context.Context, s Snapshot, secrets Secrets, part string, w provider.TreeWriter) error {
	meter := t.Meter("restore", part, Unknown)
	defer meter.End()
	if !s.HasChunkedMemory() {
		return t.unsealStream(ctx, s, secrets, part, meter.Over(w))
	}
	image, err := t.OpenMemory(ctx, s, secrets)
	if err != nil {
		return err
	}
	defer image.Close()
	return image.WritePart(ctx, part, meter.Over(w))
}

// unsealStream is Unseal for version 1, in which a part is a file of the sealed tree: a tree's stream, compressed and
// then encrypted.
func (t *Tx) unsealStream(ctx context.Context, s Snapshot, secrets Secrets, part string, w provider.TreeWriter) error {
	top, err := t.Top(s.Memory.Sealed)
	if err != nil {
		return err
	}
	file, found, err := t.Lookup(top, part)
	if !found {
		return err
	}
	identity, err := parseKey(secrets.Key)
	if err != nil {
		return err
	}
	// Reading and checking, decrypting, and writing each take about as long, so they run in parallel.
	encrypted := readAhead(t.Open(ctx, file))
	defer encrypted.Close()
	decrypted, err := age.Decrypt(encrypted, identity)
	if err != nil {
		return err
	}
	compressed := readAhead(decrypted)
	defer compressed.Close()
	plain, err := zstd.NewReader(compressed, zstd.WithDecoderConcurrency(1))
	if err != nil {
		return err
	}
	defer plain.Close()
	return tree.Decode(plain, w)
}

package catalog

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"slices"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Seal stores a sealed tree with one file for each of parts, whose function writes the tree that goes in the file.
// The files are encrypted under a new key, which Seal returns.
func (t *Tx) Seal(parts map[string]func(provider.TreeWriter) error) (_ objects.Ref, key string, _ error) {
	identity, err := age.GenerateX25519Identity()
	if err != nil {
		return objects.Ref{}, "", err
	}
	b := t.NewBuilder()
	if err := b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir | 0o700}); err != nil {
		return objects.Ref{}, "", err
	}
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		if err := b.Entry(provider.Entry{Path: name, Mode: 0o600}); err != nil {
			return objects.Ref{}, "", err
		}
		if err := seal(dataWriter{b}, identity, parts[name]); err != nil {
			return objects.Ref{}, "", err
		}
	}
	ref, err := t.Finish(b, objects.Ref{})
	return ref, identity.String(), err
}

// seal writes the tree from produce to w as a stream, compressed and then encrypted for identity.
func seal(w io.Writer, identity *age.X25519Identity, produce func(provider.TreeWriter) error) error {
	encrypted, err := age.Encrypt(w, identity.Recipient())
	if err != nil {
		return err
	}
	compressed, err := zstd.NewWriter(encrypted, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false))
	if err != nil {
		return err
	}
	err = tree.Encode(compressed, produce)
	compressErr := compressed.Close()
	encryptErr := encrypted.Close()
	if err != nil {
		return err
	}
	return errors.Join(compressErr, encryptErr)
}

// A dataWriter is an [io.Writer] to the current file of a tree.
type dataWriter struct{ provider.TreeWriter }

func (w dataWriter) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return len(p), w.Data(p)
}

// Unseal writes the tree in one part of a memory snapshot to w. It writes nothing if the snapshot has no such part.
func (t *Tx) Unseal(ctx context.Context, s Snapshot, secrets Secrets, part string, w provider.TreeWriter) error {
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
	meter := t.Meter("restore", part, Unknown)
	defer meter.End()
	// Reading and checking, decrypting, and writing each take about as long, so they run in parallel.
	sealed := readAhead(t.Open(ctx, file))
	defer sealed.Close()
	decrypted, err := age.Decrypt(sealed, identity)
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
	return tree.Decode(plain, meter.Over(w))
}

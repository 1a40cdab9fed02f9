package catalog

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"filippo.io/age"
	"github.com/klauspost/compress/zstd"

	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// The files in a sealed tree. Each is a whole tree, as a stream.
const (
	MemoryPart = "memory"
	DiskPart   = "disk"
)

// Secrets are what a memory snapshot keeps under the master key. No public key is
// ever stored, so what decrypts was written by a holder of that key.
type Secrets struct {
	// ID ties them to one manifest.
	ID string `json:"id"`
	// Key is the snapshot's own.
	Key    string `json:"key"`
	Engine []byte `json:"engine,omitempty"`
	// Gateway is the identity that the processes in the snapshot know.
	Gateway []byte `json:"gateway,omitempty"`
	// Masked holds the values of variables that the log masks, which the processes may still have.
	Masked [][]byte `json:"masked,omitempty"`
	// Timeouts is how long each command in the snapshot that has a timeout may still run.
	Timeouts map[provider.ProcessID]time.Duration `json:"timeouts,omitempty"`
	// Marked says that a secret was given to a command.
	Marked bool `json:"marked,omitzero"`
}

// parseKey takes the text of a key's file too, with its comments.
func parseKey(text string) (*age.X25519Identity, error) {
	identities, err := age.ParseIdentities(strings.NewReader(strings.TrimSpace(strings.TrimPrefix(text, "\ufeff"))))
	if err == nil && len(identities) == 1 {
		if identity, ok := identities[0].(*age.X25519Identity); ok {
			return identity, nil
		}
	}
	return nil, errors.New("the master key must be one age identity, which starts with AGE-SECRET-KEY-1") // err could quote it
}

func (c *Catalog) masterKey() (_ *age.X25519Identity, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.master != nil {
		return c.master, nil
	}
	path := filepath.Join(c.dir, "key")
	if _, err := os.Stat(path); errors.Is(err, fs.ErrNotExist) {
		if err := c.makeKey(path); err != nil {
			return nil, err
		}
	}
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if c.master, err = parseKey(string(text)); err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return c.master, nil
}

// makeKey links the file into place, so that of two processes the first wins.
func (c *Catalog) makeKey(path string) error {
	return draft.In(c.dir, func(dir string) error {
		fresh, err := age.GenerateX25519Identity()
		if err == nil {
			err = hostfs.WriteDurably(filepath.Join(dir, "key"), []byte(fresh.String()+"\n"))
		}
		if err == nil {
			err = os.Link(filepath.Join(dir, "key"), path)
		}
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		return hostfs.SyncDir(c.dir)
	})
}

// encrypt uses the master key.
func (c *Catalog) encrypt(plain []byte) ([]byte, error) {
	master, err := c.masterKey()
	if err != nil {
		return nil, err
	}
	r, err := age.EncryptReader(bytes.NewReader(plain), master.Recipient())
	if err != nil {
		return nil, err
	}
	return io.ReadAll(r)
}

func decrypt(sealed io.Reader, master *age.X25519Identity) (plain []byte, _ error) {
	r, err := age.Decrypt(sealed, master)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		return nil, fmt.Errorf("%w: it was encrypted under another master key, or its header is damaged", ErrWrongKey)
	}
	if err == nil {
		plain, err = io.ReadAll(r)
	}
	if err != nil {
		return nil, objects.Corrupt("it does not decrypt")
	}
	return plain, nil
}

func (t *Tx) wrap(id string, secrets Secrets) ([]byte, error) {
	secrets.ID = id
	plain, err := json.Marshal(secrets)
	if err != nil {
		return nil, err
	}
	return t.encrypt(plain)
}

// WrappedKey returns a snapshot's secrets as they are stored, or nil if it has none.
func (t *Tx) WrappedKey(s Snapshot) ([]byte, error) {
	if s.Memory == nil {
		return nil, nil
	}
	key, err := os.ReadFile(t.file(s.ID, keySuffix))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, objects.Corrupt("the key of snapshot %.12s is missing", s.ID)
	}
	return key, err
}

// Unwrap opens what WrappedKey returned.
func (t *Tx) Unwrap(s Snapshot, key []byte) (secrets Secrets, _ error) {
	master, err := t.masterKey()
	if err != nil {
		return Secrets{}, err
	}
	plain, err := decrypt(bytes.NewReader(key), master)
	if err == nil && (json.Unmarshal(plain, &secrets) != nil || secrets.ID != s.ID) {
		err = objects.Corrupt("its key is another snapshot's")
	}
	if err != nil {
		return Secrets{}, fmt.Errorf("snapshot %.12s: %w", s.ID, err)
	}
	return secrets, nil
}

// SecretsOf opens a memory snapshot's.
func (t *Tx) SecretsOf(s Snapshot) (Secrets, error) {
	key, err := t.WrappedKey(s)
	if err != nil {
		return Secrets{}, err
	}
	return t.Unwrap(s, key)
}

// erase overwrites a key first, for the filesystems on which that helps.
func erase(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return ignoreAbsent(err)
	}
	info, err := file.Stat()
	if err == nil {
		_, err = file.Write(make([]byte, info.Size()))
	}
	return errors.Join(err, file.Sync(), file.Close(), os.Remove(path))
}

// Seal stores trees under a new key, which it returns.
func (t *Tx) Seal(parts map[string]func(provider.TreeWriter) error) (_ objects.Ref, key string, _ error) {
	identity, err := age.GenerateX25519Identity()
	b := t.NewBuilder()
	err = errors.Join(err, b.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir | 0o700}))
	for _, name := range slices.Sorted(maps.Keys(parts)) {
		if err == nil {
			err = b.Entry(provider.Entry{Path: name, Mode: 0o600})
		}
		if err == nil {
			err = seal(dataWriter{b}, identity, parts[name])
		}
	}
	if err != nil {
		return objects.Ref{}, "", err
	}
	ref, err := t.Finish(b, objects.Ref{})
	return ref, identity.String(), err
}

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
	if closeErr := errors.Join(compressed.Close(), encrypted.Close()); err == nil {
		return closeErr
	}
	return err
}

type dataWriter struct{ provider.TreeWriter }

func (w dataWriter) Write(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	return len(p), w.Data(p)
}

// Unseal writes one part of a memory snapshot, or nothing if it has no such part.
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
	// Reading and checking, decrypting, and writing each take about as long, so they run side by side.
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

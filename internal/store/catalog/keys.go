package catalog

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/text/decode"
	"github.com/sandbox/sandbox/provider"
)

// MemoryPart and DiskPart name the trees in sealed memory.
const (
	MemoryPart = "memory"
	DiskPart   = "disk"
)

// Secrets are the data that a memory snapshot keeps under the master key. The public half of that key is never
// stored, so whatever decrypts was written by a holder of the master key.
type Secrets struct {
	// ID is the snapshot's id, which ties the secrets to one manifest.
	ID string `json:"id"`
	// Key is the snapshot's own key, which decrypts its sealed tree.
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

// parseKey parses an age identity. The text may be a whole key file, with comments.
func parseKey(text string) (*age.X25519Identity, error) {
	// The parser's own error could quote the key.
	errMalformed := errors.New("the master key must be one age identity, which starts with AGE-SECRET-KEY-1")
	identities, err := age.ParseIdentities(strings.NewReader(strings.TrimSpace(decode.Text([]byte(text)))))
	if err != nil || len(identities) != 1 {
		return nil, errMalformed
	}
	identity, ok := identities[0].(*age.X25519Identity)
	if !ok {
		return nil, errMalformed
	}
	return identity, nil
}

// masterKey returns the key from the options, or else the key in the store's file "key", which it makes if need be.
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

// makeKey writes a new master key to path. It links the file into place, so that the first of two processes wins.
func (c *Catalog) makeKey(path string) error {
	return cache.InDraft(c.dir, func(dir string) error {
		fresh, err := age.GenerateX25519Identity()
		if err != nil {
			return err
		}
		if err := hostfs.WriteDurably(filepath.Join(dir, "key"), []byte(fresh.String()+"\n")); err != nil {
			return err
		}
		err = os.Link(filepath.Join(dir, "key"), path)
		if err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
		return hostfs.SyncDir(c.dir)
	})
}

// encrypt encrypts plain under the master key.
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

// sealJSON encrypts a value under the master key.
func (c *Catalog) sealJSON(value any) ([]byte, error) {
	plain, err := json.Marshal(value)
	if err != nil {
		return nil, err
	}
	if err := c.Init(); err != nil {
		return nil, err
	}
	return c.encrypt(plain)
}

// openJSON is the reverse of sealJSON.
func (c *Catalog) openJSON(sealed []byte, value any) error {
	master, err := c.masterKey()
	if err != nil {
		return err
	}
	plain, err := decrypt(bytes.NewReader(sealed), master)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(plain, value); err != nil {
		return objects.Corrupt("the sealed value is malformed: %w", err)
	}
	return nil
}

// SealMasks encrypts the values that a running sandbox's log masks, for its next owner.
func (c *Catalog) SealMasks(masks [][]byte) ([]byte, error) { return c.sealJSON(masks) }

// OpenMasks is the reverse of SealMasks. Nothing stands for no masks.
func (c *Catalog) OpenMasks(sealed []byte) (masks [][]byte, _ error) {
	if len(sealed) == 0 {
		return nil, nil
	}
	err := c.openJSON(sealed, &masks)
	return masks, err
}

// decrypt is the reverse of encrypt.
func decrypt(sealed io.Reader, master *age.X25519Identity) ([]byte, error) {
	r, err := age.Decrypt(sealed, master)
	if _, wrong := errors.AsType[*age.NoIdentityMatchError](err); wrong {
		return nil, fmt.Errorf("%w: the data was encrypted under another master key, or its header is damaged",
			ErrWrongKey)
	}
	if err != nil {
		return nil, errUndecryptable
	}
	plain, err := io.ReadAll(r)
	if err != nil {
		return nil, errUndecryptable
	}
	return plain, nil
}

var errUndecryptable = objects.Corrupt("the data does not decrypt")

// wrap encrypts the secrets of the snapshot id under the master key.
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

// Unwrap decrypts what WrappedKey returned, and checks that it belongs to the snapshot s.
func (t *Tx) Unwrap(s Snapshot, key []byte) (secrets Secrets, _ error) {
	master, err := t.masterKey()
	if err != nil {
		return Secrets{}, err
	}
	plain, err := decrypt(bytes.NewReader(key), master)
	if err != nil {
		return Secrets{}, fmt.Errorf("snapshot %.12s: %w", s.ID, err)
	}
	if json.Unmarshal(plain, &secrets) != nil || secrets.ID != s.ID {
		return Secrets{}, objects.Corrupt("the key of snapshot %.12s is another snapshot's", s.ID)
	}
	return secrets, nil
}

// checkKey fails if s is a memory snapshot whose wrapped key this store cannot open.
func (t *Tx) checkKey(s Snapshot, key []byte) error {
	if s.Memory == nil {
		return nil
	}
	_, err := t.Unwrap(s, key)
	return err
}

// SecretsOf reads and decrypts the secrets of the memory snapshot s.
func (t *Tx) SecretsOf(s Snapshot) (Secrets, error) {
	key, err := t.WrappedKey(s)
	if err != nil {
		return Secrets{}, err
	}
	return t.Unwrap(s, key)
}

// erase overwrites a key's file and then deletes it. On some filesystems the overwrite destroys the old contents.
func erase(path string) error {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return ignoreAbsent(err)
	}
	writeErr := overwriteWithZeros(file)
	syncErr := hostfs.SyncAndClose(file)
	removeErr := os.Remove(path)
	return errors.Join(writeErr, syncErr, removeErr)
}

func overwriteWithZeros(file *os.File) error {
	info, err := file.Stat()
	if err != nil {
		return err
	}
	_, err = file.Write(make([]byte, info.Size()))
	return err
}

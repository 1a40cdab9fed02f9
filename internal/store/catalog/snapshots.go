package catalog

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// file returns the path of the file with the given suffix of the snapshot id.
func (c *Catalog) file(id, suffix string) string {
	return filepath.Join(c.dir, manifestsDir, id+suffix)
}

// ManifestPath returns a path that exists for as long as the snapshot id does, as a hold of package cache needs.
func (c *Catalog) ManifestPath(id string) string { return c.file(id, manifestSuffix) }

// IDs lists the ids of the store's snapshots.
func (t *Tx) IDs() (ids []string, _ error) {
	entries, err := os.ReadDir(filepath.Join(t.dir, manifestsDir))
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), manifestSuffix); ok && IsID(id) {
			ids = append(ids, id)
		}
	}
	return ids, err
}

var idOrPrefix = regexp.MustCompile(`^[0-9a-f]{6,40}$`)

// IsID reports whether id is a whole id, and not just a prefix.
func IsID(id string) bool { return len(id) == 40 && idOrPrefix.MatchString(id) }

// NotFound returns the error for an id that names no snapshot.
func NotFound(id string) error { return fmt.Errorf("%w: snapshot %.64q", ErrNotFound, id) }

// Resolve returns the whole id that starts with prefix, which must have at least six digits.
func (t *Tx) Resolve(prefix string) (string, error) {
	if IsID(prefix) {
		return prefix, nil
	}
	ids, err := t.IDs()
	if err != nil {
		return "", err
	}
	ids = slices.DeleteFunc(ids, func(id string) bool { return !strings.HasPrefix(id, prefix) })
	switch {
	case len(ids) == 0, !idOrPrefix.MatchString(prefix):
		return "", NotFound(prefix)
	case len(ids) > 1:
		return "", fmt.Errorf("%d snapshots start with %s; give more of the id", len(ids), prefix)
	}
	return ids[0], nil
}

// Load reads the manifest of a snapshot. The id may be a prefix.
func (t *Tx) Load(id string) (Snapshot, error) {
	id, err := t.Resolve(id)
	if err != nil {
		return Snapshot{}, err
	}
	text, err := os.ReadFile(t.file(id, manifestSuffix))
	if errors.Is(err, fs.ErrNotExist) {
		err = NotFound(id)
	}
	if err != nil {
		return Snapshot{}, err
	}
	return Parse(id, text)
}

// Use is like Load, and restarts the snapshot's retention. A loose snapshot stops being loose.
func (t *Tx) Use(id string) (Snapshot, error) {
	s, err := t.Load(id)
	if err != nil {
		return s, err
	}
	var keepErr, syncErr error
	if t.isLoose(s.ID) {
		keepErr = t.Keep(s.ID)
		syncErr = hostfs.SyncDir(filepath.Join(t.dir, manifestsDir)) // a power cut must not bring the mark back
	}
	touchErr := os.Chtimes(t.file(s.ID, manifestSuffix), time.Now(), time.Now())
	return s, errors.Join(keepErr, syncErr, touchErr)
}

// LastUseAndPin returns when a snapshot was last used, and whether it is pinned. An unreadable pin counts as a pin.
func (t *Tx) LastUseAndPin(id string) (lastUsed time.Time, pinned bool) {
	if info, err := os.Stat(t.file(id, manifestSuffix)); err == nil {
		lastUsed = info.ModTime()
	}
	_, err := os.Stat(t.file(id, pinSuffix))
	return lastUsed, !errors.Is(err, fs.ErrNotExist)
}

// SetPinned pins a snapshot, so that it never expires, or unpins it.
func (t *Tx) SetPinned(id string, pinned bool) error {
	s, err := t.Use(id)
	switch {
	case err != nil:
		return err
	case pinned:
		return hostfs.WriteDurably(t.file(s.ID, pinSuffix), nil)
	}
	return ignoreAbsent(os.Remove(t.file(s.ID, pinSuffix)))
}

// ignoreAbsent returns nil if err says that a file does not exist, and err otherwise.
func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Record fills in the version, time and totals of m, and adds the snapshot. Only a memory snapshot has secrets.
func (t *Tx) Record(m Manifest, secrets *Secrets) (Snapshot, error) {
	s, key, err := t.complete(m, secrets)
	if err != nil {
		return s, err
	}
	return s, t.addKept(s, key)
}

// complete fills in and encodes m, and encrypts secrets if there are any. It stores nothing.
func (t *Tx) complete(m Manifest, secrets *Secrets) (s Snapshot, key []byte, err error) {
	m.Version = manifestVersion
	m.Created = time.Now().UTC()
	m.Files, m.Size = 0, 0
	counted := []objects.Ref{m.Root}
	for _, mount := range m.Mounts {
		counted = append(counted, mount.Tree)
	}
	if m.Memory != nil {
		m.Version = chunkedMemoryVersion
		counted = append(counted, m.Memory.Sealed)
	}
	for _, ref := range slices.DeleteFunc(counted, objects.Ref.IsZero) {
		top, err := t.Top(ref)
		if err != nil {
			return s, nil, err
		}
		m.Files += top.Below.Entries
		m.Size += top.Below.Bytes
	}
	text, err := json.Marshal(m)
	if err != nil {
		return s, nil, err
	}
	if len(text) > MaxManifest {
		return s, nil, fmt.Errorf("%w: a snapshot's manifest, with its labels and paths, may have %d bytes",
			provider.ErrLimit, MaxManifest)
	}
	s, err = Parse(idOf(text), text)
	if err != nil || secrets == nil {
		return s, nil, err
	}
	key, err = t.wrap(s.ID, *secrets)
	return s, key, err
}

// addKept is like add, but first removes any loose mark that the snapshot has.
func (t *Tx) addKept(s Snapshot, key []byte) error {
	if err := t.Keep(s.ID); err != nil {
		return err
	}
	return t.add(s, key)
}

// add stores the snapshot s with its encrypted key. The manifest is written last, once the objects and the key are
// durable.
func (t *Tx) add(s Snapshot, key []byte) error {
	defer t.changed()
	if err := t.Commit(); err != nil {
		return err
	}
	if s.Memory != nil {
		if err := hostfs.WriteDurably(t.file(s.ID, keySuffix), key); err != nil {
			return err
		}
	}
	return hostfs.WriteDurably(t.file(s.ID, manifestSuffix), s.Text)
}

// Delete removes a snapshot, and erases its key. Its objects stay until a collection.
// Delete accepts a damaged snapshot, but not one that a later release has written.
func (t *Tx) Delete(id string) error {
	if _, err := t.Load(id); isNewerFormat(err) {
		return err
	}
	err := os.Remove(t.file(id, manifestSuffix))
	if errors.Is(err, fs.ErrNotExist) {
		return NotFound(id)
	}
	if err != nil {
		return err
	}
	t.changed()
	keyErr := erase(t.file(id, keySuffix))
	pinErr := ignoreAbsent(os.Remove(t.file(id, pinSuffix)))
	looseErr := t.Keep(id)
	return errors.Join(keyErr, pinErr, looseErr)
}

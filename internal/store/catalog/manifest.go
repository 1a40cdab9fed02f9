package catalog

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxManifest bounds a manifest, and a key's file.
	MaxManifest = 1 << 20
	// MaxMounts bounds those of one sandbox.
	MaxMounts = 16

	manifestSuffix = ".json"
	keySuffix      = ".key"
	pinSuffix      = ".pin"
)

// A Manifest describes a snapshot, whose id is its hash.
type Manifest struct {
	Version int                  `json:"version"`
	Kind    provider.Persistence `json:"kind"`
	Created time.Time            `json:"created"`
	Parent  string               `json:"parent,omitzero"`
	Labels  map[string]string    `json:"labels,omitempty"`
	Files   int64                `json:"files"`
	Size    int64                `json:"size"`

	// Root is the directory, or else the changes over the image, if there are any.
	Root   objects.Ref `json:"root,omitzero"`
	Mounts []Mount     `json:"mounts,omitempty"`

	Image   string `json:"image,omitzero"`
	ImageID string `json:"imageId,omitzero"`
	User    string `json:"user,omitzero"`
	Dir     string `json:"dir,omitzero"`

	Memory *Memory `json:"memory,omitzero"`
}

// A Mount is a directory that lay over the image.
type Mount struct {
	Path string      `json:"path"`
	Tree objects.Ref `json:"tree"`
	// From is the snapshot that was first mounted there.
	From string `json:"from,omitzero"`
	// Lower is the tree that the memory in the snapshot goes with.
	Lower objects.Ref `json:"lower,omitzero"`
}

// Memory is what a memory snapshot has beyond files.
type Memory struct {
	Provider string            `json:"provider"`
	Needs    map[string]string `json:"needs"`
	Limits   provider.Limits   `json:"limits"`
	// Shared says that a resumed sandbox goes on using the decrypted files.
	Shared bool `json:"shared,omitzero"`
	// Lower is to the root what Mount.Lower is to a mount.
	Lower objects.Ref `json:"lower,omitzero"`
	// Sealed is a tree of encrypted files.
	Sealed objects.Ref `json:"sealed"`
}

// Trees lists all that the snapshot refers to, with mounts before the root.
func (m Manifest) Trees() (refs []objects.Ref) {
	for _, mount := range m.Mounts {
		refs = append(refs, mount.Tree, mount.Lower)
	}
	if refs = append(refs, m.Root); m.Memory != nil {
		refs = append(refs, m.Memory.Lower, m.Memory.Sealed)
	}
	return slices.DeleteFunc(refs, objects.Ref.IsZero)
}

func (m Manifest) valid() bool {
	for _, mount := range m.Mounts {
		if mount.Tree.IsZero() || !path.IsAbs(mount.Path) || path.Clean(mount.Path) != mount.Path {
			return false
		}
	}
	if m.Kind == provider.Directory {
		return !m.Root.IsZero() && m.Mounts == nil && m.Memory == nil
	}
	return m.Kind != provider.Ephemeral && len(m.Mounts) <= MaxMounts && (m.Kind == provider.Memory) == (m.Memory != nil)
}

// A Snapshot is a manifest as it is stored.
type Snapshot struct {
	ID string
	Manifest
	Text []byte
}

func idOf(text []byte) string { return fmt.Sprintf("%.20x", sha256.Sum256(text)) }

// Parse reads the manifest that is said to have an id.
func Parse(id string, text []byte) (Snapshot, error) {
	s := Snapshot{ID: id, Text: text}
	if idOf(text) != id {
		return s, objects.Corrupt("the manifest of snapshot %.40q does not match its id", id)
	}
	what := fmt.Sprintf("the manifest of snapshot %.12s", id)
	err := decodeVersioned(what, text, manifestVersion, &s.Manifest)
	if err == nil && !s.valid() {
		err = objects.Corrupt("%s is malformed", what)
	}
	return s, err
}

func (c *Catalog) file(id, suffix string) string {
	return filepath.Join(c.dir, manifestsDir, id+suffix)
}

// Witness is a file that exists for as long as a snapshot does.
func (c *Catalog) Witness(id string) string { return c.file(id, manifestSuffix) }

// IDs lists the snapshots.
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

// IsID reports whether id is a whole one.
func IsID(id string) bool { return len(id) == 40 && idOrPrefix.MatchString(id) }

// NotFound is the error for an id that names nothing.
func NotFound(id string) error { return fmt.Errorf("snapshot %.64q %w", id, ErrNotFound) }

// Resolve completes an id from at least its first six digits.
func (t *Tx) Resolve(prefix string) (string, error) {
	if IsID(prefix) {
		return prefix, nil
	}
	ids, err := t.IDs()
	switch ids = slices.DeleteFunc(ids, func(id string) bool { return !strings.HasPrefix(id, prefix) }); {
	case err != nil:
		return "", err
	case len(ids) == 0, !idOrPrefix.MatchString(prefix):
		return "", NotFound(prefix)
	case len(ids) > 1:
		return "", fmt.Errorf("%d snapshots start with %s; give more of the id", len(ids), prefix)
	}
	return ids[0], nil
}

// Load reads a manifest.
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

// Use is like Load, and starts the snapshot's retention afresh.
func (t *Tx) Use(id string) (Snapshot, error) {
	s, err := t.Load(id)
	if err != nil {
		return s, err
	}
	if t.isLoose(s.ID) { // a power cut must not bring the mark back
		err = errors.Join(t.Keep(s.ID), hostfs.SyncDir(filepath.Join(t.dir, manifestsDir)))
	}
	return s, errors.Join(err, os.Chtimes(t.file(s.ID, manifestSuffix), time.Now(), time.Now()))
}

// Standing says when a snapshot was last used, and whether it is pinned.
func (t *Tx) Standing(id string) (lastUsed time.Time, pinned bool) {
	if info, err := os.Stat(t.file(id, manifestSuffix)); err == nil {
		lastUsed = info.ModTime()
	}
	_, err := os.Stat(t.file(id, pinSuffix))
	return lastUsed, !errors.Is(err, fs.ErrNotExist)
}

// SetPinned spares a snapshot from retention, or stops doing so.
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

func ignoreAbsent(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// Record completes a manifest and adds it. A memory snapshot comes with its secrets.
func (t *Tx) Record(m Manifest, secrets *Secrets) (Snapshot, error) {
	s, key, err := t.complete(m, secrets)
	if err != nil {
		return s, err
	}
	return s, t.addKept(s, key)
}

func (t *Tx) complete(m Manifest, secrets *Secrets) (s Snapshot, key []byte, err error) {
	m.Version, m.Created, m.Files, m.Size = manifestVersion, time.Now().UTC(), 0, 0
	counted := []objects.Ref{m.Root}
	for _, mount := range m.Mounts {
		counted = append(counted, mount.Tree)
	}
	if m.Memory != nil {
		counted = append(counted, m.Memory.Sealed)
	}
	for _, ref := range slices.DeleteFunc(counted, objects.Ref.IsZero) {
		top, err := t.Top(ref)
		if err != nil {
			return s, nil, err
		}
		m.Files, m.Size = m.Files+top.Below.Entries, m.Size+top.Below.Bytes
	}
	text, err := json.Marshal(m)
	if err != nil {
		return s, nil, err
	}
	if len(text) > MaxManifest {
		return s, nil, fmt.Errorf("%w: a snapshot's manifest, with its labels and paths, may have %d bytes", provider.ErrLimit, MaxManifest)
	}
	if s, err = Parse(idOf(text), text); err == nil && secrets != nil {
		key, err = t.wrap(s.ID, *secrets)
	}
	return s, key, err
}

func (t *Tx) addKept(s Snapshot, key []byte) error {
	if err := t.Keep(s.ID); err != nil {
		return err
	}
	return t.add(s, key)
}

// add makes a snapshot appear, once all that it needs is durable.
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

// Delete forgets a snapshot, and destroys its key. Its objects wait for a collection.
// It takes one that is damaged, but not one of a later release.
func (t *Tx) Delete(id string) error {
	if _, err := t.Load(id); isNewer(err) {
		return err
	}
	if err := os.Remove(t.file(id, manifestSuffix)); errors.Is(err, fs.ErrNotExist) {
		return NotFound(id)
	} else if err != nil {
		return err
	}
	t.changed()
	return errors.Join(erase(t.file(id, keySuffix)), ignoreAbsent(os.Remove(t.file(id, pinSuffix))), t.Keep(id))
}

package catalog

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// Sandbox and Volume are the kinds of thing that have names.
const (
	Sandbox = "sandbox"
	Volume  = "volume"
)

// A Head points a name at its last save, which is never collected.
type Head struct {
	// Version is that of the head and of its Settings.
	Version  int             `json:"version"`
	Kind     string          `json:"kind"`
	Name     string          `json:"name"`
	Snapshot string          `json:"snapshot"`
	Settings json.RawMessage `json:"settings,omitempty"`
	// Follows is the bucket's last head that this machine has seen. IsShared says that this head is a copy of that
	// one, and not a later save that only this machine has.
	Follows  string `json:"follows,omitzero"`
	IsShared bool   `json:"shared,omitzero"`
	// Losses says, in sentences for the name's next user, which of the last writes the save lacks.
	Losses []string `json:"losses,omitempty"`
}

// Head returns the head of the claimed name.
func (c *NameLock) Head() (Head, error) {
	head, err := readHead(c.path)
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w: %s %q", ErrNotFound, c.Kind, c.Name)
	}
	return head, err
}

// readHead reads the head in the file at path.
func readHead(path string) (Head, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return Head{}, err
	}
	return parseHead(path, text)
}

// parseHead decodes and checks a head. Errors call it what.
func parseHead(what string, text []byte) (head Head, _ error) {
	if err := decodeVersioned(what, text, headVersion, &head); err != nil {
		return head, err
	}
	if !IsID(head.Snapshot) {
		return head, objects.Corrupt("%s is malformed", what)
	}
	return head, nil
}

// writeHead replaces the head of the claimed name in this store, durably.
func (c *NameLock) writeHead(head Head) error {
	encoded, err := json.Marshal(head)
	if err != nil {
		return err
	}
	return hostfs.WriteDurably(c.path, encoded)
}

// Heads returns the head of every name. If some cannot be read, it returns the others with the error.
func (t *Tx) Heads() (heads []Head, _ error) {
	entries, err := os.ReadDir(filepath.Join(t.dir, headsDir))
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), manifestSuffix) {
			continue
		}
		head, readErr := readHead(filepath.Join(t.dir, headsDir, entry.Name()))
		if readErr != nil {
			err = errors.Join(err, ignoreAbsent(readErr))
			continue
		}
		heads = append(heads, head)
	}
	return heads, err
}

// Advance points the claimed name at the snapshot s, which was made for it, and deletes the name's previous save.
func (t *Tx) Advance(ctx context.Context, c *NameLock, s Snapshot, settings any, losses ...string) error {
	encoded, err := json.Marshal(settings)
	if err != nil {
		return err
	}
	old, err := c.Head() // there may be none
	if isNewerFormat(err) {
		return err
	}
	head := Head{
		Version: headVersion, Kind: c.Kind, Name: c.Name, Snapshot: s.ID,
		Settings: encoded, Follows: old.Follows, Losses: losses,
	}
	if c.lease == nil {
		return t.advanceLocal(c, s, head)
	}
	err = t.advanceShared(ctx, c, s, head)
	if errors.Is(err, ErrNotShared) || errors.Is(err, ErrInUse) {
		_ = t.Delete(s.ID) // after a failure, a collection deletes the snapshot
	}
	return err
}

// Losses returns [Head.Losses] of a name, or nil if its head cannot be read.
func (c *Catalog) Losses(kind, name string) []string {
	head, _ := readHead(filepath.Join(c.dir, headsDir, FileName(kind, name)+manifestSuffix))
	return head.Losses
}

// SetLosses replaces the losses of a name's last save, if it has one.
func (t *Tx) SetLosses(ctx context.Context, c *NameLock, losses []string) error {
	head, err := c.Head()
	if errors.Is(err, ErrNotFound) {
		return nil
	}
	if err != nil || slices.Equal(head.Losses, losses) {
		return err
	}
	head.Losses = losses
	return t.rewriteHead(ctx, c, head)
}

// SetSettings replaces the settings of a name's last save.
func (t *Tx) SetSettings(ctx context.Context, c *NameLock, settings any) error {
	head, err := c.Head()
	if err != nil {
		return err
	}
	if head.Settings, err = json.Marshal(settings); err != nil {
		return err
	}
	return t.rewriteHead(ctx, c, head)
}

// rewriteHead stores a head that still points at the same snapshot.
func (t *Tx) rewriteHead(ctx context.Context, c *NameLock, head Head) error {
	if c.lease != nil {
		s, err := t.Load(head.Snapshot)
		if err == nil && t.advanceShared(ctx, c, s, head) == nil {
			return nil
		}
		// The bucket did not take the head, but the name's next user on this machine must still be told.
	}
	return c.writeHead(head)
}

// advanceLocal writes head, which points at s, in this store only, and deletes the name's previous save.
func (t *Tx) advanceLocal(c *NameLock, s Snapshot, head Head) error {
	old, _ := c.Head() // there may be none
	t.markLoose(old.Snapshot)
	if err := c.writeHead(head); err != nil {
		return err
	}
	// The save has succeeded. If one of these steps fails, a collection deletes what is left.
	_ = t.Keep(s.ID)
	if old.Snapshot != s.ID {
		_ = t.deleteOldSave(old, s.Trees())
	}
	return nil
}

// Forget deletes the claimed name, with its last save.
func (t *Tx) Forget(ctx context.Context, c *NameLock) error {
	if _, err := c.Head(); isNewerFormat(err) {
		return err
	}
	if c.lease != nil {
		wasInBucket, err := t.forgetShared(ctx, c)
		if err != nil {
			return err
		}
		if _, err := c.Head(); wasInBucket && errors.Is(err, ErrNotFound) {
			return nil // only the bucket had the name
		}
	}
	return t.forgetLocal(c)
}

// forgetLocal deletes the claimed name and its last save from this store only. The head may be damaged.
func (t *Tx) forgetLocal(c *NameLock) error {
	head, err := c.Head()
	if err != nil && !errors.Is(err, objects.ErrCorrupt) {
		return err
	}
	t.markLoose(head.Snapshot)
	writerErr := ignoreAbsent(os.Remove(c.writerPath()))
	headErr := os.Remove(c.path)
	syncErr := hostfs.SyncDir(filepath.Dir(c.path))
	if err := errors.Join(writerErr, headErr, syncErr); err != nil {
		return err
	}
	return t.deleteOldSave(head, nil)
}

// deleteOldSave deletes the save that the head old pointed at, unless the save is pinned. It also deletes the
// checkouts of the save's trees, except those in keep.
func (t *Tx) deleteOldSave(old Head, keep []objects.Ref) error {
	if _, pinned := t.LastUseAndPin(old.Snapshot); pinned || !IsID(old.Snapshot) {
		return nil
	}
	s, _ := t.Load(old.Snapshot) // a damaged save is deleted all the same
	err := t.Delete(old.Snapshot)
	if errors.Is(err, ErrNotFound) || isNewerFormat(err) {
		return nil
	}
	for _, ref := range s.Trees() {
		if !slices.Contains(keep, ref) {
			err = errors.Join(err, t.Evict(ref))
		}
	}
	return err
}

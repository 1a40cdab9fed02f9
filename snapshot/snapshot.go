// Package snapshot is a store of directories, filesystems and memory images. The store is content-addressed, so equal
// parts are kept once. Each write is atomic, and each read is verified. Several processes may share one store.
//
// Package sandbox fills a store from running sandboxes. By itself, this package saves and extracts host directories,
// and moves snapshots between machines, as archives or through a [Remote].
package snapshot

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/provider"
)

// The errors of this package. Test for them with [errors.Is].
var (
	// ErrNotFound reports an id that names no snapshot in this store.
	ErrNotFound = catalog.ErrNotFound
	// ErrInUse reports a snapshot that is pinned, or is a sandbox's or a volume's last save.
	ErrInUse = catalog.ErrInUse
	// ErrCorrupt reports data that is damaged, missing or malformed.
	ErrCorrupt = objects.ErrCorrupt
	// ErrWrongKey reports data that was encrypted under another master key.
	ErrWrongKey = catalog.ErrWrongKey
	// ErrLimit reports a snapshot that exceeds [Options.MaxSize], or another of the limits in docs/limits.md.
	ErrLimit = provider.ErrLimit
)

// An ID names a snapshot, and is 40 hexadecimal digits. In a local store the first six or more are enough.
type ID string

// Kind says how much a snapshot holds.
type Kind = provider.Persistence

// The kinds of snapshot.
const (
	Directory  = provider.Directory  // one directory
	Filesystem = provider.Filesystem // all changes over an image, and the mounted directories
	Memory     = provider.Memory     // all that Filesystem has, and the running processes
)

// Info describes a snapshot.
type Info struct {
	ID   ID   `json:"id"`
	Kind Kind `json:"kind"`
	// Parent is the snapshot that this snapshot's sandbox or directory started from. The parent may no longer exist.
	Parent ID                `json:"parent,omitzero"`
	Labels map[string]string `json:"labels,omitempty"`
	// Files and Size count the names and the bytes of contents, without holes and before deduplication.
	Files int64 `json:"files"`
	Size  int64 `json:"size"`

	Created  time.Time `json:"created"`
	LastUsed time.Time `json:"lastUsed"`
	Pinned   bool      `json:"pinned,omitzero"`
	// Owner is "sandbox NAME" or "volume NAME" if the snapshot is the last save of that sandbox or volume.
	Owner string `json:"owner,omitzero"`

	// Image is the image that the changes apply to, and Mounts are the guest's paths of the mounted directories.
	Image  string   `json:"image,omitzero"`
	Mounts []string `json:"mounts,omitempty"`
	// Needs is what a host must have in order to resume the memory.
	Needs map[string]string `json:"needs,omitempty"`
}

// Options configure a store. The zero value suits one machine.
type Options struct {
	// Key is the master key, from [NewKey] or age-keygen. It encrypts memory snapshots, and everything in a [Remote].
	// Keep its public half secret too. The default key is made at random and kept in the store, in the file "key".
	Key string
	// Retention is how long after its last use a snapshot is kept. The default is 30 days.
	Retention time.Duration
	// MaxSize bounds the bytes in each tree of a snapshot. The default is 64 GiB.
	MaxSize int64
	// Progress, if set, is called as long steps advance. It may be called concurrently.
	Progress func(provider.Progress)
}

// NewKey returns a random master key.
func NewKey() (string, error) {
	identity, err := age.GenerateX25519Identity()
	if err != nil {
		return "", err
	}
	return identity.String(), nil
}

// A Store is a directory of snapshots. It is safe for concurrent use, and needs no closing.
type Store struct {
	inner
	catalog   *catalog.Catalog
	retention time.Duration
}

// inner lets this module's other packages reach a Store's catalog.
type inner = handle.To[*catalog.Catalog]

// Open returns the store in dir. The directory must be a store already, or be empty or absent.
func Open(dir string, opts Options) (*Store, error) {
	if opts.Retention < 0 {
		return nil, fmt.Errorf("retention %v is negative", opts.Retention)
	}
	c, err := catalog.New(dir, catalog.Options{Key: opts.Key, MaxSize: opts.MaxSize, Progress: opts.Progress})
	if err != nil {
		return nil, err
	}
	if err := c.Init(); err != nil {
		return nil, err
	}
	return &Store{handle.New(c), c, cmp.Or(opts.Retention, catalog.DefaultRetention)}, nil
}

// withSnapshot runs work on the snapshot id, and restarts the snapshot's retention.
func (s *Store) withSnapshot(ctx context.Context, id ID, work func(*catalog.Tx, catalog.Snapshot) error) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error {
		found, err := t.Use(string(id))
		if err != nil {
			return err
		}
		return work(t, found)
	})
}

// withNewSnapshot runs work, which adds a snapshot, and returns the snapshot's id.
func (s *Store) withNewSnapshot(
	ctx context.Context, work func(*catalog.Tx) (catalog.Snapshot, error),
) (id ID, err error) {
	err = s.catalog.Do(ctx, func(t *catalog.Tx) error {
		added, err := work(t)
		if err != nil {
			return err
		}
		id = ID(added.ID)
		return nil
	})
	return id, err
}

// describe returns the Info of s. The heads say whether s has an owner.
func describe(t *catalog.Tx, s catalog.Snapshot, heads []catalog.Head) Info {
	info := Info{
		ID: ID(s.ID), Kind: s.Kind, Parent: ID(s.Parent), Labels: s.Labels, Files: s.Files, Size: s.Size,
		Created: s.Created, Image: s.Image, Owner: ownerOf(s.ID, heads),
	}
	info.LastUsed, info.Pinned = t.LastUseAndPin(s.ID)
	for _, mount := range s.Mounts {
		info.Mounts = append(info.Mounts, mount.Path)
	}
	if s.Memory != nil {
		info.Needs = s.Memory.Needs
	}
	return info
}

// ownerOf returns [Info.Owner] for the snapshot id.
func ownerOf(id string, heads []catalog.Head) string {
	for _, head := range heads {
		if head.Snapshot == id {
			return head.Kind + " " + head.Name
		}
	}
	return ""
}

// Get describes a snapshot.
func (s *Store) Get(ctx context.Context, id ID) (info Info, err error) {
	err = s.catalog.Do(ctx, func(t *catalog.Tx) error {
		found, err := t.Load(string(id))
		if err != nil {
			return err
		}
		heads, err := t.Heads()
		info = describe(t, found, heads)
		return err
	})
	return info, err
}

// List describes the snapshots, oldest first. If some are damaged, List returns the
// others together with the error.
func (s *Store) List(ctx context.Context) (list []Info, err error) {
	err = s.catalog.Do(ctx, func(t *catalog.Tx) error {
		heads, headsErr := t.Heads()
		ids, err := t.IDs()
		for _, id := range ids {
			if found, loadErr := t.Load(id); loadErr == nil {
				list = append(list, describe(t, found, heads))
			} else if !errors.Is(loadErr, ErrNotFound) {
				err = errors.Join(err, loadErr)
			}
		}
		return errors.Join(headsErr, err)
	})
	slices.SortFunc(list, func(a, b Info) int { return a.Created.Compare(b.Created) })
	return list, err
}

// Pin protects a snapshot from expiry and from removal.
func (s *Store) Pin(ctx context.Context, id ID) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error { return t.Pin(ctx, string(id)) })
}

// Unpin undoes Pin.
func (s *Store) Unpin(ctx context.Context, id ID) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error { return t.SetPinned(string(id), false) })
}

// Remove deletes a snapshot. Its descendants, and the sandboxes that use it, are unaffected. The key to its memory is
// erased at once, and its files take space until [Store.Collect]. A copy that was exported or pushed stays, and still
// has that key: see [Store.RemoveRemote].
func (s *Store) Remove(ctx context.Context, id ID) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error {
		whole, err := t.Resolve(string(id))
		if err != nil {
			return err
		}
		heads, err := t.Heads()
		if err != nil {
			return err
		}
		if owner := ownerOf(whole, heads); owner != "" {
			return fmt.Errorf("%w: snapshot %.12s is the last save of %s; remove that", ErrInUse, whole, owner)
		}
		if _, pinned := t.LastUseAndPin(whole); pinned {
			return fmt.Errorf("%w: snapshot %.12s is pinned; unpin it first", ErrInUse, whole)
		}
		deleteErr := t.Delete(whole)
		notesErr := t.SweepNotes()
		return errors.Join(deleteErr, notesErr)
	})
}

// Collected lists the snapshots that a collection deleted, and counts the bytes that it freed.
type Collected struct {
	Expired []ID  `json:"expired"`
	Bytes   int64 `json:"bytes"`
}

// Collect deletes the snapshots that are past their retention, and the saves that a crash left without their name.
// It then frees the contents that nothing needs. Collect waits for saves and reads in progress, and later ones wait
// for Collect. Running sandboxes are unaffected.
func (s *Store) Collect(ctx context.Context) (Collected, error) {
	expired, freed, err := s.catalog.Collect(ctx, time.Now().Add(-s.retention))
	result := Collected{Expired: make([]ID, len(expired)), Bytes: freed}
	for i, id := range expired {
		result.Expired[i] = ID(id)
	}
	return result, err
}

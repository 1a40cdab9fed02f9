// Package snapshot is a store of directories, filesystems and memory images. It
// is content-addressed, so equal parts are kept once; each write is atomic and
// each read verified. Several processes may share one.
//
// Package sandbox fills it from running sandboxes. By itself it saves and
// extracts host directories, and moves snapshots between machines.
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

// Test for these with [errors.Is].
var (
	// ErrNotFound is an id that names no snapshot in this store.
	ErrNotFound = catalog.ErrNotFound
	// ErrInUse is a snapshot that is pinned, or is a sandbox's or a volume's last save.
	ErrInUse = catalog.ErrInUse
	// ErrCorrupt is data that is damaged, missing or malformed.
	ErrCorrupt = objects.ErrCorrupt
	// ErrWrongKey is data that was encrypted under another master key.
	ErrWrongKey = catalog.ErrWrongKey
	// ErrLimit is a snapshot past [Options.MaxSize], or another of the limits in docs/limits.md.
	ErrLimit = provider.ErrLimit
)

// An ID is 40 hexadecimal digits. In a local store its first six or more will do.
type ID string

// Kind says how much a snapshot holds.
type Kind = provider.Persistence

// The kinds of snapshot.
const (
	Directory  = provider.Directory  // one directory
	Filesystem = provider.Filesystem // all changes over an image, and the mounted directories
	Memory     = provider.Memory     // those, and the running processes
)

// Info describes a snapshot.
type Info struct {
	ID   ID   `json:"id"`
	Kind Kind `json:"kind"`
	// Parent is the snapshot that this one grew from. It need not still exist.
	Parent ID                `json:"parent,omitzero"`
	Labels map[string]string `json:"labels,omitempty"`
	// Files and Size count the contents, without holes and before sharing.
	Files int64 `json:"files"`
	Size  int64 `json:"size"`

	Created  time.Time `json:"created"`
	LastUsed time.Time `json:"lastUsed"`
	Pinned   bool      `json:"pinned,omitzero"`
	// Owner is "sandbox NAME" or "volume NAME" for the last save of one.
	Owner string `json:"owner,omitzero"`

	// Image is what the changes lie over, and Mounts are the guest's paths.
	Image  string   `json:"image,omitzero"`
	Mounts []string `json:"mounts,omitempty"`
	// Needs is what a host must have in order to resume the memory.
	Needs map[string]string `json:"needs,omitempty"`
}

// Options configure a store. The zero value suits one machine.
type Options struct {
	// Key is the master key, from [NewKey] or age-keygen. It encrypts memory
	// snapshots, and all in a [Remote]; keep its public half secret too. The default
	// is made at random and kept in the store, in the file "key".
	Key string
	// Retention is how long after its last use a snapshot is kept. The default is 30 days.
	Retention time.Duration
	// MaxSize bounds the bytes in each tree of a snapshot. The default is 64 GiB.
	MaxSize int64
	// Progress is told how long steps advance. It may be called concurrently.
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

// A Store is safe for concurrent use, and needs no closing.
type Store struct {
	inner
	catalog   *catalog.Catalog
	retention time.Duration
}

type inner = handle.To[*catalog.Catalog]

// Open returns the store in dir, which must be one, or be empty or absent.
func Open(dir string, opts Options) (*Store, error) {
	if opts.Retention < 0 {
		return nil, fmt.Errorf("retention %v is negative", opts.Retention)
	}
	c, err := catalog.New(dir, catalog.Options{Key: opts.Key, MaxSize: opts.MaxSize, Progress: opts.Progress})
	if err != nil {
		return nil, err
	}
	if err := c.Claim(); err != nil {
		return nil, err
	}
	return &Store{handle.New(c), c, cmp.Or(opts.Retention, catalog.DefaultRetention)}, nil
}

// using runs work on a snapshot, which counts as a use of it.
func (s *Store) using(ctx context.Context, id ID, work func(*catalog.Tx, catalog.Snapshot) error) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error {
		found, err := t.Use(string(id))
		if err != nil {
			return err
		}
		return work(t, found)
	})
}

// adding runs work that yields a snapshot.
func (s *Store) adding(ctx context.Context, work func(*catalog.Tx) (catalog.Snapshot, error)) (id ID, err error) {
	err = s.catalog.Do(ctx, func(t *catalog.Tx) error {
		added, err := work(t)
		if err == nil {
			id = ID(added.ID)
		}
		return err
	})
	return id, err
}

func describe(t *catalog.Tx, s catalog.Snapshot, heads []catalog.Head) Info {
	info := Info{
		ID: ID(s.ID), Kind: s.Kind, Parent: ID(s.Parent), Labels: s.Labels, Files: s.Files, Size: s.Size, Created: s.Created, Image: s.Image,
		Owner: ownerOf(s.ID, heads),
	}
	info.LastUsed, info.Pinned = t.Standing(s.ID)
	for _, mount := range s.Mounts {
		info.Mounts = append(info.Mounts, mount.Path)
	}
	if s.Memory != nil {
		info.Needs = s.Memory.Needs
	}
	return info
}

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

// List describes the snapshots, oldest first. If some are damaged, it returns the
// others beside the error.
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

// Pin keeps a snapshot past its retention, and from being removed.
func (s *Store) Pin(ctx context.Context, id ID) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error { return t.SetPinned(string(id), true) })
}

// Unpin undoes Pin.
func (s *Store) Unpin(ctx context.Context, id ID) error {
	return s.catalog.Do(ctx, func(t *catalog.Tx) error { return t.SetPinned(string(id), false) })
}

// Remove deletes a snapshot. Its descendants, and the sandboxes that use it, are
// unaffected. Its memory is erased at once, with its key; its files take space
// until [Store.Collect]. A copy that was exported or pushed stays, with that key:
// see [Store.RemoveRemote].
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
			return fmt.Errorf("snapshot %.12s is %w as the last save of %s; remove that", whole, ErrInUse, owner)
		}
		if _, pinned := t.Standing(whole); pinned {
			return fmt.Errorf("snapshot %.12s is %w; unpin it first", whole, ErrInUse)
		}
		return errors.Join(t.Delete(whole), t.SweepNotes())
	})
}

// Collected is what a collection deleted.
type Collected struct {
	Expired []ID  `json:"expired"`
	Bytes   int64 `json:"bytes"`
}

// Collect deletes the snapshots that are past their retention, and the saves that a crash
// left without their name, and frees what nothing needs. It waits for saves and reads in
// progress, and later ones wait for it; running sandboxes are unaffected.
func (s *Store) Collect(ctx context.Context) (Collected, error) {
	expired, freed, err := s.catalog.Collect(ctx, time.Now().Add(-s.retention))
	result := Collected{Expired: make([]ID, len(expired)), Bytes: freed}
	for i, id := range expired {
		result.Expired[i] = ID(id)
	}
	return result, err
}

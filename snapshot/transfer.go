package snapshot

import (
	"context"
	"io"

	"github.com/sandbox/sandbox/internal/store/catalog"
)

// Export writes a snapshot as one file. Its memory stays encrypted; its files are not.
func (s *Store) Export(ctx context.Context, id ID, w io.Writer) error {
	return s.using(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error { return t.Export(ctx, found, w) })
}

// Import adds what Export wrote, under the same id. It trusts none of it. A memory
// snapshot needs the master key that it was taken under.
func (s *Store) Import(ctx context.Context, r io.Reader) (ID, error) {
	return s.adding(ctx, func(t *catalog.Tx) (catalog.Snapshot, error) { return t.Import(ctx, r) })
}

// A Remote is a bucket that stores with one master key share. It is not trusted:
// all that it is given is encrypted and authenticated. Package snapshot/cloud makes one of
// any gocloud.dev bucket.
//
// Its methods are called concurrently, and must end when their context does. A call that
// stalls or fails is made again, unless its error matches [io/fs.ErrNotExist] or [io/fs.ErrPermission].
type Remote interface {
	// Get returns an error that matches [io/fs.ErrNotExist] if there is no such name.
	Get(ctx context.Context, name string) (io.ReadCloser, error)
	// Put writes all of data or nothing.
	Put(ctx context.Context, name string, data []byte) error
	// List returns the whole names that start with prefix. It must show each Put that has returned.
	List(ctx context.Context, prefix string) ([]string, error)
	// Delete succeeds if there is no such name.
	Delete(ctx context.Context, name string) error
}

// Push sends a snapshot, and returns how many bytes that took. It leaves out what this
// store has pushed there or pulled from there, if the remote still has it. So after a
// failure, a second call goes on where the first stopped.
func (s *Store) Push(ctx context.Context, id ID, remote Remote) (sent int64, err error) {
	err = s.using(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
		sent, err = t.Push(ctx, found, remote)
		return err
	})
	return sent, err
}

// Pull is the reverse of Push.
func (s *Store) Pull(ctx context.Context, id ID, remote Remote) error {
	_, err := s.adding(ctx, func(t *catalog.Tx) (catalog.Snapshot, error) { return t.Pull(ctx, string(id), remote) })
	return err
}

// RemoveRemote deletes a snapshot from a remote, with the key to its memory there. It gives [ErrInUse]
// for the save of a shared name. The contents take space until [Store.CollectRemote]. A copy in a
// store stays, and can be pushed again.
func (s *Store) RemoveRemote(ctx context.Context, id ID, remote Remote) error {
	if info, err := s.Get(ctx, id); err == nil {
		id = info.ID // so that a prefix will do for a snapshot that this store has
	}
	return s.catalog.RemoveFromBucket(ctx, string(id), remote)
}

// RemoteCollected is what a collection of a [Remote] did. A bundle has up to about 8 MiB of contents.
type RemoteCollected struct {
	// Bundles counts those that were deleted.
	Bundles int `json:"bundles"`
	// Withheld counts those that no snapshot needs, but that stay until [Store.UpgradeRemote].
	Withheld int `json:"withheld,omitzero"`
}

// CollectRemote frees the contents that no snapshot in a remote needs. It deletes no snapshot. Other
// machines may push, pull and collect meanwhile, and none of them waits. If it cannot read one of the
// snapshots, as under another key, it deletes nothing.
func (s *Store) CollectRemote(ctx context.Context, remote Remote) (RemoteCollected, error) {
	collected, err := s.catalog.CollectBucket(ctx, remote)
	return RemoteCollected{Bundles: collected.Deleted, Withheld: collected.Withheld}, err
}

// UpgradeRemote lets collections free what the first release has pushed, too. That release could
// reuse a bundle just as it is deleted, so it refuses the remote from then on. Call this when no
// machine runs that release any more. It cannot be undone.
func (s *Store) UpgradeRemote(ctx context.Context, remote Remote) error {
	return s.catalog.UpgradeBucket(ctx, remote)
}

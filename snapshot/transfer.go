package snapshot

import (
	"context"
	"io"

	"github.com/sandbox/sandbox/internal/store/catalog"
)

// Export writes a snapshot to w as one archive. The memory stays encrypted, but the files are not encrypted.
func (s *Store) Export(ctx context.Context, id ID, w io.Writer) error {
	return s.withSnapshot(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error { return t.Export(ctx, found, w) })
}

// Import adds the snapshot in an archive from Export, under the same id. It verifies the whole archive. A memory
// snapshot needs the master key that it was taken under.
func (s *Store) Import(ctx context.Context, r io.Reader) (ID, error) {
	return s.withNewSnapshot(ctx, func(t *catalog.Tx) (catalog.Snapshot, error) { return t.Import(ctx, r) })
}

// A Remote is a bucket that several stores with the same master key share. The bucket is not trusted: everything that
// it is given is encrypted and authenticated. Package snapshot/cloud makes a Remote of any gocloud.dev bucket.
//
// Its methods are called concurrently, and must end when their context does. A call that
// stalls or fails is made again, unless its error matches [io/fs.ErrNotExist] or [io/fs.ErrPermission].
type Remote interface {
	// Get opens the file name. If there is no such file, the error matches [io/fs.ErrNotExist].
	Get(ctx context.Context, name string) (io.ReadCloser, error)
	// Put creates or replaces the file name. It writes all of data or nothing.
	Put(ctx context.Context, name string, data []byte) error
	// List returns the whole names that start with prefix. It must show each Put that has returned.
	List(ctx context.Context, prefix string) ([]string, error)
	// Delete removes the file name. It succeeds if there is no such file.
	Delete(ctx context.Context, name string) error
}

// Push sends a snapshot to remote, and returns the bytes sent. It leaves out the contents that this store has pushed
// there or pulled from there, if the remote still has them. So after a failure, a second call goes on where the first
// stopped.
func (s *Store) Push(ctx context.Context, id ID, remote Remote) (sent int64, err error) {
	err = s.withSnapshot(ctx, id, func(t *catalog.Tx, found catalog.Snapshot) error {
		sent, err = t.Push(ctx, found, remote)
		return err
	})
	return sent, err
}

// Pull fetches a snapshot from remote, without the contents that this store already has. It needs the whole id.
func (s *Store) Pull(ctx context.Context, id ID, remote Remote) error {
	_, err := s.withNewSnapshot(ctx, func(t *catalog.Tx) (catalog.Snapshot, error) {
		return t.Pull(ctx, string(id), remote)
	})
	return err
}

// RemoveRemote deletes a snapshot from a remote, with the key to its memory there. It returns [ErrInUse]
// for the save of a shared name. The contents take space until [Store.CollectRemote]. A copy in a
// store stays, and can be pushed again.
func (s *Store) RemoveRemote(ctx context.Context, id ID, remote Remote) error {
	if info, err := s.Get(ctx, id); err == nil {
		id = info.ID // so that a prefix will do for a snapshot that this store has
	}
	return s.catalog.RemoveFromBucket(ctx, string(id), remote)
}

// RemoteCollected is the result of [Store.CollectRemote]. It counts bundles, which are the files in which a remote
// keeps contents. A bundle has up to about 8 MiB.
type RemoteCollected struct {
	// Bundles counts the bundles that were deleted.
	Bundles int `json:"bundles"`
	// Withheld counts the bundles that no snapshot needs, but that stay until [Store.UpgradeRemote].
	Withheld int `json:"withheld,omitzero"`
}

// CollectRemote frees the contents that no snapshot in a remote needs. It deletes no snapshot. Other
// machines may push, pull and collect meanwhile, and none of them waits. If one of the snapshots cannot be
// read, for example because it was pushed under another key, nothing is deleted.
func (s *Store) CollectRemote(ctx context.Context, remote Remote) (RemoteCollected, error) {
	collected, err := s.catalog.CollectBucket(ctx, remote)
	return RemoteCollected{Bundles: collected.Deleted, Withheld: collected.Withheld}, err
}

// UpgradeRemote lets collections also free the bundles that the first release has pushed. That release could reuse a
// bundle just as the bundle is deleted, so the upgrade makes that release refuse the remote. Call UpgradeRemote when
// no machine runs the first release any more. It cannot be undone.
func (s *Store) UpgradeRemote(ctx context.Context, remote Remote) error {
	return s.catalog.UpgradeBucket(ctx, remote)
}

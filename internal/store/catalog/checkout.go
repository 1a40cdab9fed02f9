package catalog

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// The checkout of a tree is a directory named for the tree's hash. These suffixes name the files beside it.
const (
	lockSuffix   = ".lock"   // locked, shared, by each user of the checkout
	makingSuffix = ".making" // locked by the process that is unpacking the checkout
	trashSuffix  = ".trash-" // a checkout that is being deleted
)

const (
	lockRetry = 5 * time.Millisecond

	// treeDir, inside a checkout, holds the tree's files.
	treeDir = "fs"
	// lostOwnersFile, inside a checkout, says that the files could not be given their owners.
	lostOwnersFile = "lost-owners"
	// ownerMarksFile is beside lostOwnersFile if the files have their owners as marks.
	ownerMarksFile = "owner-marks"
)

// A Checkout is a tree unpacked as a directory, to be an overlay's lower layer. Until the Checkout is
// closed, neither the directory nor the tree is collected.
type Checkout struct {
	Tree objects.Ref
	Dir  string
	// LostOwners says that the process that unpacked the tree could not give the files their owners.
	LostOwners bool
	// HasOwnerMarks says that those owners are recorded as owner marks.
	HasOwnerMarks bool

	lock *flock.Flock
}

// Close ends the use of the checkout. It may be called on the zero value.
func (c Checkout) Close() {
	if c.lock != nil {
		c.lock.Close()
	}
}

// checkout returns the path of the checkout of the tree ref.
func (c *Catalog) checkout(ref objects.Ref) string {
	return filepath.Join(c.dir, checkoutsDir, ref.String())
}

// CheckOut returns the checkout of the tree ref. It unpacks the tree only if the checkout does not exist yet.
func (t *Tx) CheckOut(ctx context.Context, ref objects.Ref) (Checkout, error) {
	path := t.checkout(ref)
	has := func(name string) bool {
		_, err := os.Stat(filepath.Join(path, name))
		return err == nil
	}
	if has(lostOwnersFile) && !has(ownerMarksFile) {
		if err := t.Evict(ref); err != nil { // so that the checkout is made again, with marks
			return Checkout{}, err
		}
	}
	c := Checkout{Tree: ref, Dir: filepath.Join(path, treeDir), lock: flock.New(path + lockSuffix)}
	if _, err := c.lock.TryRLockContext(ctx, lockRetry); err != nil {
		c.Close()
		return Checkout{}, err
	}
	// Setting the time records the use, and fails if the checkout does not exist.
	if os.Chtimes(path, time.Now(), time.Now()) != nil {
		if err := t.makeCheckout(ctx, ref); err != nil {
			c.Close()
			return Checkout{}, err
		}
	}
	c.LostOwners = has(lostOwnersFile)
	c.HasOwnerMarks = has(ownerMarksFile)
	return c, nil
}

// makeCheckout unpacks the tree ref and renames it into place, unless another process does so first.
func (t *Tx) makeCheckout(ctx context.Context, ref objects.Ref) error {
	path := t.checkout(ref)
	making := flock.New(path + makingSuffix)
	if _, err := making.TryLockContext(ctx, lockRetry); err != nil {
		return err
	}
	defer making.Close()
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	return cache.InDraft(t.dir, func(dir string) error {
		fresh := filepath.Join(dir, "checkout")
		if err := t.unpack(ctx, ref, fresh); err != nil {
			return err
		}
		if err := hostfs.SyncTree(fresh); err != nil { // nothing verifies the files after a power cut
			return err
		}
		return os.Rename(fresh, path)
	})
}

// unpack writes the contents of a checkout of the tree ref to the new directory dir.
func (t *Tx) unpack(ctx context.Context, ref objects.Ref, dir string) error {
	if err := os.MkdirAll(filepath.Join(dir, treeDir), 0o700); err != nil {
		return err
	}
	isPrivileged := hostfs.Privileged()
	opts := tree.ExtractOptions{Privileged: isPrivileged, Layer: true, MarkOwners: !isPrivileged}
	lostOwners := false
	err := tree.Extract(filepath.Join(dir, treeDir), opts, func(w provider.TreeWriter) error {
		return t.WriteTree(ctx, ref, "unpack", tree.Rewrite(w, func(e *provider.Entry) bool {
			if !isPrivileged && (e.UID != 0 || e.GID != 0) {
				lostOwners = true
			}
			return true
		}))
	})
	if err != nil || !lostOwners {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, lostOwnersFile), nil, 0o600); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, ownerMarksFile), nil, 0o600)
}

// Evict deletes the checkout of the tree ref, unless the checkout is in use or has a hold.
func (t *Tx) Evict(ref objects.Ref) error {
	path := t.checkout(ref)
	if _, err := os.Stat(path); err != nil {
		return ignoreAbsent(err)
	}
	lock := flock.New(path + lockSuffix)
	if free, err := lock.TryLock(); !free {
		return err
	}
	if t.isHeld(ref) {
		return lock.Close()
	}
	// A rename needs no room on a disk that may be full.
	trash := path + trashSuffix + rand.Text()
	renameErr := ignoreAbsent(os.Rename(path, trash))
	unlockErr := lock.Close()
	if err := errors.Join(renameErr, unlockErr); err != nil {
		return err
	}
	// A power cut must not bring back the name of a checkout whose files have been deleted.
	if err := hostfs.SyncDir(filepath.Dir(path)); err != nil {
		return err
	}
	return hostfs.RemoveAll(trash)
}

// Hold is like CheckOut, but only protects the tree from collection, and makes no directory.
func (t *Tx) Hold(ctx context.Context, ref objects.Ref) (Checkout, error) {
	c := Checkout{Tree: ref, lock: flock.New(t.checkout(ref) + lockSuffix)}
	_, err := c.lock.TryRLockContext(ctx, lockRetry)
	return c, err
}

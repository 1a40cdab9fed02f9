package catalog

import (
	"context"
	"crypto/rand"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/draft"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	lockSuffix   = ".lock"
	makingSuffix = ".making"
	trashSuffix  = ".trash-"
	lockRetry    = 5 * time.Millisecond

	treeDir        = "fs"
	lostOwnersFile = "lost-owners"
	// ownerMarksFile is beside lostOwnersFile if the files have their owners as marks.
	ownerMarksFile = "owner-marks"
)

// TopOf is like Top, and gives the zero Node for the zero Ref.
func (t *Tx) TopOf(ref objects.Ref) (merkle.Node, error) {
	if ref.IsZero() {
		return merkle.Node{}, nil
	}
	return t.Top(ref)
}

// Finish makes a tree of a builder's changes to another, which may be zero.
func (t *Tx) Finish(b *merkle.Builder, base objects.Ref) (objects.Ref, error) {
	top, err := t.TopOf(base)
	if err == nil {
		top, err = b.Over(top)
	}
	if err != nil || !top.Mode.IsDir() {
		return objects.Ref{}, err
	}
	return t.Plant(top)
}

// WriteTree writes one, and reports its progress as the given action.
func (t *Tx) WriteTree(ctx context.Context, ref objects.Ref, action string, w provider.TreeWriter) error {
	top, err := t.Top(ref)
	if err != nil {
		return err
	}
	meter := t.Meter(action, ref.String()[:12], top.Below.Bytes)
	defer meter.End()
	return t.Write(ctx, top, meter.Over(w))
}

// A Checkout is a tree as a directory, for an overlay to lie on. Until it is
// closed, neither the directory nor the tree is collected.
type Checkout struct {
	Tree objects.Ref
	Dir  string
	// LostOwners says that this process could not give the files their owners.
	LostOwners bool
	// HasOwnerMarks says that it recorded those owners as package ownermark describes.
	HasOwnerMarks bool

	lock *flock.Flock
}

// Close may be called on the zero value.
func (c Checkout) Close() {
	if c.lock != nil {
		c.lock.Close()
	}
}

func (c *Catalog) checkout(ref objects.Ref) string {
	return filepath.Join(c.dir, checkoutsDir, ref.String())
}

// CheckOut writes the directory only if it is not there yet.
func (t *Tx) CheckOut(ctx context.Context, ref objects.Ref) (Checkout, error) {
	path := t.checkout(ref)
	has := func(name string) bool {
		_, err := os.Stat(filepath.Join(path, name))
		return err == nil
	}
	if has(lostOwnersFile) && !has(ownerMarksFile) {
		if err := t.Evict(ref); err != nil { // so that it is made again, with marks
			return Checkout{}, err
		}
	}
	c := Checkout{Tree: ref, Dir: filepath.Join(path, treeDir), lock: flock.New(path + lockSuffix)}
	_, err := c.lock.TryRLockContext(ctx, lockRetry)
	if err == nil && os.Chtimes(path, time.Now(), time.Now()) != nil {
		err = t.makeCheckout(ctx, ref)
	}
	if err != nil {
		c.Close()
		return Checkout{}, err
	}
	c.LostOwners, c.HasOwnerMarks = has(lostOwnersFile), has(ownerMarksFile)
	return c, nil
}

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
	return draft.In(t.dir, func(drafts string) error {
		fresh, opts, lostOwners := filepath.Join(drafts, "checkout"), tree.ExtractOptions{Privileged: hostfs.Privileged(), Layer: true}, false
		opts.MarkOwners = !opts.Privileged
		if err := os.MkdirAll(filepath.Join(fresh, treeDir), 0o700); err != nil {
			return err
		}
		err := tree.Extract(filepath.Join(fresh, treeDir), opts, func(w provider.TreeWriter) error {
			return t.WriteTree(ctx, ref, "unpack", tree.Rewrite(w, func(e *provider.Entry) bool {
				lostOwners = lostOwners || !opts.Privileged && e.UID|e.GID != 0
				return true
			}))
		})
		if err == nil && lostOwners {
			err = errors.Join(
				os.WriteFile(filepath.Join(fresh, lostOwnersFile), nil, 0o600),
				os.WriteFile(filepath.Join(fresh, ownerMarksFile), nil, 0o600))
		}
		if err == nil {
			err = hostfs.SyncTree(fresh) // nothing checks the files again
		}
		if err != nil {
			return err
		}
		return os.Rename(fresh, path)
	})
}

// Evict deletes a tree's checkout, unless that is in use or has a hold.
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
	err := errors.Join(ignoreAbsent(os.Rename(path, trash)), lock.Close())
	if err != nil {
		return err
	}
	// A power cut must not bring back the name of a checkout whose files have gone.
	if err := hostfs.SyncDir(filepath.Dir(path)); err != nil {
		return err
	}
	return hostfs.RemoveAll(trash)
}

// Source gives a tree that is held to an engine that has no use for its directory.
func (c *Catalog) Source(ref objects.Ref) provider.TreeSource {
	if ref.IsZero() {
		return nil
	}
	return func(ctx context.Context, w provider.TreeWriter) error {
		return c.Do(ctx, func(t *Tx) error { return t.WriteTree(ctx, ref, "copy", w) })
	}
}

// Borrow copies a tree from another store, and holds it here.
func (t *Tx) Borrow(ctx context.Context, from *Catalog, ref objects.Ref) (Checkout, error) {
	err := from.Do(ctx, func(lender *Tx) error {
		marker := merkle.Marker{Found: func(object objects.Ref) error {
			blob, err := lender.GetBlob(object)
			if err != nil {
				return err
			}
			return t.PutBlob(blob)
		}}
		return marker.Mark(ctx, lender.Forest, ref)
	})
	if err == nil {
		err = t.Commit()
	}
	if err != nil {
		return Checkout{}, err
	}
	return t.Hold(ctx, ref)
}

// Hold is CheckOut without the directory.
func (t *Tx) Hold(ctx context.Context, ref objects.Ref) (Checkout, error) {
	c := Checkout{Tree: ref, lock: flock.New(t.checkout(ref) + lockSuffix)}
	_, err := c.lock.TryRLockContext(ctx, lockRetry)
	return c, err
}

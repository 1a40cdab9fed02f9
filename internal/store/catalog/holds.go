package catalog

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// holdInfix joins a tree and a sandbox's id in the name of a hold. A hold is an empty file
// that protects the tree and its checkout for as long as that sandbox's files are in the state
// directory. Unlike a checkout's lock, a hold survives the death of the sandbox's owner, and a power cut.
const holdInfix = ".hold-"

// HoldFor puts a hold on each of checkouts for the sandbox id, so that the sandbox's changes can be salvaged after a
// crash. The checkouts may belong to different stores.
func HoldFor(id string, checkouts ...Checkout) error {
	dirs := map[string]bool{}
	for _, c := range checkouts {
		if c.lock == nil {
			continue
		}
		if err := os.WriteFile(c.holdPath(id), nil, 0o600); err != nil {
			return err
		}
		dirs[filepath.Dir(c.lock.Path())] = true
	}
	for dir := range dirs {
		// This also makes the rename durable that put each checkout in place.
		if err := hostfs.SyncDir(dir); err != nil {
			return err
		}
	}
	return nil
}

// holdPath returns the file that holds c for the sandbox id.
func (c Checkout) holdPath(id string) string {
	return strings.TrimSuffix(c.lock.Path(), lockSuffix) + holdInfix + id
}

// heldTrees returns the trees that have a hold, and removes the holds of sandboxes whose files are gone.
func (c *Catalog) heldTrees() (map[objects.Ref]bool, error) {
	dir := filepath.Join(c.dir, checkoutsDir)
	stateDir := filepath.Dir(filepath.Dir(c.dir)) // only a store in namespaces/ has holds
	entries, err := os.ReadDir(dir)
	held := map[objects.Ref]bool{}
	for _, entry := range entries {
		var ref objects.Ref
		text, id, isHold := strings.Cut(entry.Name(), holdInfix)
		if !isHold || ref.UnmarshalText([]byte(text)) != nil {
			continue
		}
		if state.HasFilesOf(stateDir, id) {
			held[ref] = true
		} else {
			os.Remove(filepath.Join(dir, entry.Name()))
		}
	}
	return held, err
}

// isHeld reports whether the tree ref has a hold. To be safe, it reports true if the holds cannot be read.
func (c *Catalog) isHeld(ref objects.Ref) bool {
	held, err := c.heldTrees()
	return err != nil || held[ref]
}

// markHeldTrees marks the trees that have a hold, which the changes in a dead sandbox or its remains apply to.
func (t *Tx) markHeldTrees(ctx context.Context, marker *merkle.Marker) {
	held, _ := t.heldTrees() // markCheckouts has just read the directory without an error
	for ref := range held {
		_ = marker.Mark(ctx, t.Forest, ref) // one damaged tree must not stop the collection
	}
}

// KeepTreesFor is like [HoldFor], for those of trees that are in this store.
func (t *Tx) KeepTreesFor(ctx context.Context, id string, trees []objects.Ref) error {
	for _, ref := range trees {
		if _, err := t.Top(ref); err != nil {
			continue
		}
		if err := t.keepTreeFor(ctx, id, ref); err != nil {
			return fmt.Errorf("hold tree %.12s: %w", ref, err)
		}
	}
	return nil
}

// keepTreeFor puts a hold on the tree ref for the sandbox id.
func (t *Tx) keepTreeFor(ctx context.Context, id string, ref objects.Ref) error {
	c, err := t.Hold(ctx, ref)
	if err != nil {
		c.Close()
		return err
	}
	defer c.Close()
	return HoldFor(id, c)
}

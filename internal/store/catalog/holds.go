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
// that keeps the tree and its checkout for as long as that sandbox's files are in the state
// directory. Unlike a checkout's lock, it outlasts the sandbox's owner and a power cut.
const holdInfix = ".hold-"

// KeepFor holds checkouts for the salvage of a sandbox. They may belong to different stores.
func KeepFor(id string, checkouts ...Checkout) error {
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

func (c Checkout) holdPath(id string) string {
	return strings.TrimSuffix(c.lock.Path(), lockSuffix) + holdInfix + id
}

// heldTrees lists the trees that have a hold, and removes the holds that have lapsed.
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

// isHeld is true too if the holds cannot be read.
func (c *Catalog) isHeld(ref objects.Ref) bool {
	held, err := c.heldTrees()
	return err != nil || held[ref]
}

// markHeldTrees keeps what the changes in a dead sandbox, or in its remains, are changes to.
func (t *Tx) markHeldTrees(ctx context.Context, marker *merkle.Marker) {
	held, _ := t.heldTrees() // markCheckouts has read the directory
	for ref := range held {
		_ = marker.Mark(ctx, t.Forest, ref) // a damaged one must not stop all collection
	}
}

// KeepTreesFor is KeepFor for those of the trees that are in this store.
func (t *Tx) KeepTreesFor(ctx context.Context, id string, trees []objects.Ref) error {
	for _, ref := range trees {
		if _, err := t.Top(ref); err != nil {
			continue
		}
		c, err := t.Hold(ctx, ref)
		if err == nil {
			err = KeepFor(id, c)
		}
		c.Close()
		if err != nil {
			return fmt.Errorf("hold tree %.12s: %w", ref, err)
		}
	}
	return nil
}

package persist

import (
	"context"
	"crypto/sha256"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// A layerSet is a sandbox's layers, the names that they are saved to, and how the saves so far have gone.
// It is all that a save needs beside the guest's changes, so recovery can make one from a journal.
//
// One goroutine at a time uses it: recovery's, or the one within [lifecycle.Machine.Exclusive].
// Only the methods that say so may be called by others.
type layerSet struct {
	space       *Namespace
	engine      *engine.Engine
	lease       *state.Lease
	description *description.Current

	// mu is held to change these, and by other goroutines to read them.
	mu sync.Mutex
	// name is nil if the sandbox is ephemeral.
	name     *heldName
	mounts   []*mount
	reserved reservedName

	// base is the root's lower tree, which lies over the image. It is zero if there is none.
	base catalog.Checkout
	// parent is the snapshot that the next snapshot of the root grows from.
	parent string
	// poolTrees is set while some lower trees are only in the store of a pool's namespace.
	poolTrees *poolTrees
	// copiedFromPool holds the copies of those trees, once they have been made.
	copiedFromPool []catalog.Checkout

	// savedTrees are those of the name's last save by this sandbox. It is nil until there has been one.
	savedTrees []objects.Ref
	lastSaves  map[*heldName]lastSave
	// scanned holds a key for each lower tree and set of secrets that a scan has found to be clean.
	scanned map[[sha256.Size]byte]bool

	// isSaved says that the end can lose nothing more, so no salvage is needed.
	isSaved bool
	// lastSaveErr is why the last save before the end failed.
	lastSaveErr error
	// reasonToKeepRemains, if set, tells of files that the last save left out and the engine still has.
	reasonToKeepRemains error
}

func (n *Namespace) newLayerSet(e *engine.Engine, lease *state.Lease, d *description.Current) *layerSet {
	return &layerSet{
		space:       n,
		engine:      e,
		lease:       lease,
		description: d,
		lastSaves:   map[*heldName]lastSave{},
		scanned:     map[[sha256.Size]byte]bool{},
	}
}

// A mount is one of a sandbox's layers, or is about to be.
type mount struct {
	description.Mount
	// lower is zero for an empty directory that is yet to be made.
	lower catalog.Checkout
	// parent is the snapshot that the next snapshot of this directory grows from.
	parent string
	// volume is nil unless the mount is saved to one, and saved is the tree that the volume last got.
	volume *heldName
	saved  objects.Ref
	// isPrivate says that the lower tree is a name's save, which nothing else mounts.
	isPrivate bool
	// isInherited says that an earlier sandbox had the mount, and may have put a file in its way.
	isInherited bool
}

func (m *mount) release() {
	m.lower.Close()
	m.volume.release()
}

// entry describes the mount in a manifest, where it has the tree current.
func (m *mount) entry(current objects.Ref) catalog.Mount {
	return catalog.Mount{Path: m.Path, Tree: current, From: string(m.Snapshot)}
}

func (l *layerSet) options() *Options { return &l.space.store.opts }

func (l *layerSet) persistence() provider.Persistence {
	return l.description.Get().Settings.Persistence
}

// setName gives the sandbox a name, which it has locked, or with nil takes its name away.
func (l *layerSet) setName(name *heldName, level provider.Persistence) {
	l.mu.Lock()
	l.name = name
	l.mu.Unlock()
	l.description.Update(func(d *description.Sandbox) {
		d.Settings.Persistence = level
		d.Name = ""
		if name != nil {
			d.Name = name.Name
		}
	})
}

// addMount makes m the next layer.
func (l *layerSet) addMount(m *mount) {
	l.mu.Lock()
	l.mounts = append(l.mounts, m)
	l.mu.Unlock()
	l.description.Update(func(d *description.Sandbox) {
		d.Settings.Mounts = append(slices.Clip(d.Settings.Mounts), m.Mount)
	})
}

// names lists the names that the layers are saved to. Any goroutine may call it.
func (l *layerSet) names() (names []*heldName) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.name != nil {
		names = append(names, l.name)
	}
	if reserved := l.wantedReservedLocked(); reserved != nil {
		names = append(names, reserved)
	}
	for _, m := range l.mounts {
		if m.volume != nil {
			names = append(names, m.volume)
		}
	}
	return names
}

// layer returns the guest's path of layer n, and its lower tree.
func (l *layerSet) layer(n int) (dir string, lower objects.Ref) {
	if n == 0 {
		return "/", l.base.Tree
	}
	return l.mounts[n-1].Path, l.mounts[n-1].lower.Tree
}

// mountLayers returns the layers of the mounts that meet a condition.
func (l *layerSet) mountLayers(wanted func(*mount) bool) (numbers []int) {
	for i, m := range l.mounts {
		if wanted(m) {
			numbers = append(numbers, i+1)
		}
	}
	return numbers
}

// layerOf returns the layer in which the guest sees a path.
func (l *layerSet) layerOf(name string) int {
	for i, m := range slices.Backward(l.mounts) {
		if tree.Within(m.Path, name) {
			return i + 1
		}
	}
	return 0
}

// nameOf returns the name that layer n is saved to, or nil.
func (l *layerSet) nameOf(n int) *heldName {
	if n > 0 && l.mounts[n-1].Volume != "" {
		return l.mounts[n-1].volume
	}
	return l.name
}

// newManifest describes the sandbox without its mounts. For [provider.Directory] it leaves out the root.
func (l *layerSet) newManifest(level provider.Persistence, root objects.Ref) catalog.Manifest {
	d := l.description.Get()
	m := catalog.Manifest{
		Kind: max(level, provider.Filesystem), Image: d.Settings.Image, User: d.Settings.User, Dir: d.Settings.Dir,
	}
	if level > provider.Directory {
		m.Root = root
		m.ImageID = d.Actual.Guest.ImageID
	}
	return m
}

// poolTrees are the base and the first mounts of a member that was claimed from another namespace's pool.
type poolTrees struct {
	namespace *Namespace
	mounts    int
}

// copyPoolTrees copies the trees of l.poolTrees into the owner's store, the first time that is needed.
func (l *layerSet) copyPoolTrees(ctx context.Context, t *catalog.Tx) error {
	if l.poolTrees == nil {
		return nil
	}
	for n := range 1 + l.poolTrees.mounts {
		_, lower := l.layer(n)
		if lower.IsZero() {
			continue
		}
		copied, err := t.CopyTreeFrom(ctx, l.poolTrees.namespace.Catalog, lower)
		if err != nil {
			return err
		}
		l.copiedFromPool = append(l.copiedFromPool, copied)
	}
	l.poolTrees = nil
	return nil
}

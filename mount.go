package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"time"
	"unicode/utf8"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// A Mount is a directory that is kept apart from the image. It covers what was at
// its path, and is copy-on-write: the snapshot itself never changes.
type Mount struct {
	// Path is in the guest. It is created if need be, and may lie inside another mount.
	Path string `json:"path"`
	// Snapshot is a directory snapshot to start from. Without one, the directory
	// is empty and belongs to the sandbox's user.
	Snapshot snapshot.ID `json:"snapshot,omitzero"`
	// Volume, if set, keeps the directory under that name for later sandboxes, one
	// at a time. Snapshot counts only when the volume is new.
	Volume string `json:"volume,omitzero"`
}

// A mount is one of a sandbox's layers, or is about to be.
type mount struct {
	Mount
	lower catalog.Checkout // zero for a directory that is yet to be made
	// parent is the snapshot that the next of this directory grows from.
	parent string
	volume *nameLock
	// saved is the tree that the volume or the sandbox's name last got.
	saved objects.Ref
	// isPrivate says that the lower tree is a save of a name, which nothing else mounts.
	isPrivate bool
	// isStored says that an earlier sandbox had it, and may have put something in its way.
	isStored bool
}

func checkTarget(what, target string) error {
	switch clean := path.Clean(target); {
	case !path.IsAbs(clean) || clean == "/":
		return fmt.Errorf("%s target %q must be an absolute path below /", what, target)
	case slices.ContainsFunc(systemDirs, func(dir string) bool { return tree.Within(dir, clean) }):
		return fmt.Errorf("%s target %q is in a directory that the sandbox provides", what, target)
	}
	return checkText(target)
}

// systemDirs are the engine's, and are in no snapshot.
var systemDirs = []string{"/dev", "/proc", "/sys"}

func (m Mount) check() error {
	if !utf8.ValidString(m.Path) {
		return fmt.Errorf("mount target %q is not UTF-8", m.Path)
	}
	if m.Volume != "" {
		return errors.Join(checkTarget("mount", m.Path), catalog.CheckName(m.Volume))
	}
	return checkTarget("mount", m.Path)
}

var errTooManyMounts = fmt.Errorf("%w: a sandbox may have %d mounts", ErrLimit, catalog.MaxMounts)

// checkFits refuses a mount that would cover another, or lie in the host's directory.
func checkFits(next Mount, before []*mount, binds []Bind) error {
	if len(before) >= catalog.MaxMounts {
		return errTooManyMounts
	}
	for _, other := range before {
		if tree.Within(next.Path, other.Path) {
			return invalid("mount", fmt.Errorf("%s would cover the mount at %s", next.Path, other.Path))
		}
	}
	for _, bind := range binds {
		if tree.Within(next.Path, bind.Guest) || tree.Within(bind.Guest, next.Path) {
			return invalid("mount", fmt.Errorf("%s overlaps the bind at %s", next.Path, bind.Guest))
		}
	}
	return invalid("mount", next.check())
}

// load finds a snapshot, and fetches it if only the remote store has it.
func (n *namespace) load(ctx context.Context, t *catalog.Tx, id snapshot.ID) (catalog.Snapshot, error) {
	s, err := t.Use(string(id))
	if errors.Is(err, ErrNotFound) && n.remote() != nil {
		return t.Pull(ctx, string(id), n.remote())
	}
	return s, err
}

// findTree claims the mount's volume, and says what it is to start with, if anything.
func (m *Manager) findTree(ctx context.Context, t *catalog.Tx, next *mount, held *nameLock) (_ objects.Ref, err error) {
	if next.Volume != "" {
		if next.volume, err = m.take(ctx, catalog.Volume, next.Volume, held); err != nil {
			return objects.Ref{}, err
		}
		if head, err := next.volume.Head(); !errors.Is(err, ErrNotFound) {
			var s catalog.Snapshot
			if err == nil {
				s, err = t.Use(head.Snapshot)
			}
			next.saved, next.parent, next.isPrivate = s.Root, s.Parent, true
			return s.Root, err
		}
	}
	if next.Snapshot == "" {
		return objects.Ref{}, nil
	}
	s, err := m.space.load(ctx, t, next.Snapshot)
	if err == nil && s.Kind != Directory {
		err = invalid("mount", fmt.Errorf("snapshot %.12s is of a %s; start a sandbox from it instead", s.ID, s.Kind))
	}
	if err == nil {
		err = t.DropNote(s.ID, disposableNote)
	}
	next.Snapshot, next.parent = snapshot.ID(s.ID), s.ID
	return s.Root, err
}

func (m *mount) release() {
	m.lower.Close()
	m.volume.release()
}

func (b *box) Mount(ctx context.Context, asked Mount) (err error) {
	ctx, done := b.begin(ctx, "mount")
	defer done(&err)
	if err := b.takesWork(); err != nil {
		return err
	}
	return b.mountLater(ctx, asked, asked.action())
}

func (m Mount) action() audit.Action {
	return audit.Action{Kind: audit.Mount, Path: path.Clean(m.Path), Snapshot: string(m.Snapshot), Volume: m.Volume}
}

func (b *box) mountLater(ctx context.Context, asked Mount, action audit.Action) error {
	if err := invalid("mount", asked.check()); err != nil {
		return err
	}
	receipt, err := b.pass(ctx, action)
	if err != nil {
		return err
	}
	return receipt.ends(b.inTurn(ctx, Directory, func(ctx context.Context) error {
		if err := b.takesWork(); err != nil { // the decision may have taken long
			return err
		}
		err := b.mount(ctx, asked)
		if err == nil {
			b.note()
		}
		return err
	}))
}

// passFirstMounts decides on those that come with a start or a claim, which fails if one does.
func (b *box) passFirstMounts(ctx context.Context, binds []Bind, mounts []*mount) error {
	var actions []audit.Action
	for _, bind := range binds {
		action := audit.Action{Kind: audit.Mount, Op: "bind", Path: bind.Guest, Source: bind.Host, Mode: "read-only"}
		if bind.Writable {
			action.Mode = "writable"
		}
		actions = append(actions, action)
	}
	for _, m := range mounts {
		actions = append(actions, m.action())
	}
	if len(actions) == 0 {
		return nil
	}
	_, err := b.pass(ctx, actions...)
	return err
}

func (b *box) mount(ctx context.Context, asked Mount) error {
	asked.Path = path.Clean(asked.Path)
	if err := checkFits(asked, b.mounts, b.spec.Binds); err != nil {
		return err
	}
	m := &mount{Mount: asked}
	err := b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error {
		ref, err := b.manager().findTree(ctx, t, m, nil)
		if err == nil && !ref.IsZero() {
			m.lower, err = b.checkOut(ctx, t, ref)
		}
		return err
	})
	if err == nil {
		err = b.attach(ctx, m)
	}
	if err != nil {
		m.release()
		return fmt.Errorf("mount %s: %w", m.Path, err)
	}
	return nil
}

// attach puts a mount in place. If that succeeds, it is the sandbox's to release.
func (b *box) attach(ctx context.Context, m *mount) error {
	if m.lower.Tree.IsZero() {
		if err := b.checkOutEmpty(ctx, m); err != nil {
			return err
		}
	}
	if m.isStored {
		if err := b.clearWay(ctx, m.Path); err != nil {
			return err
		}
	}
	err := b.instance.Files("0:0").Mkdir(ctx, m.Path, 0o755)
	if err == nil && m.volume != nil && m.saved.IsZero() {
		err = b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error { return m.record(ctx, t, m.lower.Tree) })
	}
	if err != nil {
		return err
	}
	if b.isReady.Load() || b.journaled.last != nil { // a process may write to the mount as soon as it is there
		defer b.forgetUnlessAdopted(m)
		if err := b.writeJournal(b.late, m); err != nil {
			return err
		}
	}
	// If this were given up half way, the guest could have a mount that nothing saves.
	mounting, cancel := b.beyond(ctx)
	defer cancel()
	layer := provider.Mount{Tree: m.lower.Dir, Source: b.manager().space.catalog.Source(m.lower.Tree), Guest: m.Path}
	if err := b.saver.Mount(mounting, len(b.mounts)+1, layer); err != nil {
		if mounting.Err() != nil {
			b.destroy(errors.New("it did not answer a request to mount"))
		}
		return err
	}
	if err := b.restoreOwners(mounting, m.lower, m.Path); err != nil {
		b.destroy(fmt.Errorf("its mount at %s did not get its owners: %w", m.Path, err))
		return err
	}
	b.adopt(m)
	return nil
}

// forgetUnlessAdopted takes a mount that failed out of the journal.
func (b *box) forgetUnlessAdopted(m *mount) {
	if slices.Contains(b.mounts, m) {
		return
	}
	if m.volume != nil {
		_ = m.volume.ClearWriter(b.lease.ID) // its next user then waits for this sandbox, and loses nothing
	}
	b.note()
}

// clearWay renames what keeps a path from being a directory, so that a save can always be resumed.
func (b *box) clearWay(ctx context.Context, dir string) error {
	if dir == "/" {
		return nil
	}
	if err := b.clearWay(ctx, path.Dir(dir)); err != nil {
		return err
	}
	files := b.instance.Files("0:0")
	if info, err := files.Stat(ctx, dir, true); err == nil && info.Mode.IsDir() {
		return nil
	}
	if err := files.Rename(ctx, dir, dir+".displaced-"+b.info.ID); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (b *box) adopt(m *mount) {
	b.inheritLosses(m.volume)
	b.update(func() { b.mounts = append(b.mounts, m) })
	if m.volume != nil {
		b.scheduleSaves()
	}
}

// checkOut makes no directory for an engine that could not see it.
func (b *box) checkOut(ctx context.Context, t *catalog.Tx, ref objects.Ref) (catalog.Checkout, error) {
	if b.info.Capabilities.Remote {
		return t.Hold(ctx, ref)
	}
	return t.CheckOut(ctx, ref)
}

func (b *box) checkOutEmpty(ctx context.Context, m *mount) error {
	return b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error {
		builder, user := t.NewBuilder(), b.instance.Info()
		err := builder.Entry(provider.Entry{Path: ".", Mode: fs.ModeDir | 0o755, UID: user.UID, GID: user.GID, ModTime: time.Unix(0, 0)})
		ref, finishErr := t.Finish(builder, objects.Ref{})
		if err = cmp.Or(err, finishErr, t.Commit()); err == nil {
			m.lower, err = b.checkOut(ctx, t, ref)
		}
		return err
	})
}

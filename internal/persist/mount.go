package persist

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// Mount adds a layer to a running sandbox. The gate has passed it already.
func (s *Sandbox) Mount(ctx context.Context, asked description.Mount) error {
	asked.Path = path.Clean(asked.Path)
	if err := s.checkFits(asked, s.mounts); err != nil {
		return err
	}
	m := &mount{Mount: asked}
	if err := s.checkOutAndAttach(ctx, m); err != nil {
		m.release()
		return fmt.Errorf("mount %s: %w", m.Path, err)
	}
	return nil
}

func (s *Sandbox) checkOutAndAttach(ctx context.Context, m *mount) error {
	err := s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		lower, err := s.space.findTree(ctx, t, m, nil)
		if err != nil || lower.IsZero() {
			return err
		}
		m.lower, err = s.checkOut(ctx, t, lower)
		return err
	})
	if err != nil {
		return err
	}
	return s.attach(ctx, m)
}

// checkFits refuses a mount that would cover an earlier one, or lie in a directory of the host.
func (s *Sandbox) checkFits(next description.Mount, earlier []*mount) error {
	if len(earlier) >= catalog.MaxMounts {
		return description.ErrTooManyMounts
	}
	for _, other := range earlier {
		if tree.Within(next.Path, other.Path) {
			return errs.Invalidf("mount", "%s would cover the mount at %s", next.Path, other.Path)
		}
	}
	for _, bind := range s.description.Get().Settings.Binds {
		if tree.Within(next.Path, bind.Guest) || tree.Within(bind.Guest, next.Path) {
			return errs.Invalidf("mount", "%s overlaps the bind at %s", next.Path, bind.Guest)
		}
	}
	return errs.Invalid("mount", next.Check())
}

// findTree locks m's volume, or shares held if that is set, and returns the tree that m is to start with.
// The tree is zero for an empty directory.
func (n *Namespace) findTree(ctx context.Context, t *catalog.Tx, m *mount, held *heldName) (objects.Ref, error) {
	if m.Volume != "" {
		saved, err := n.findVolume(ctx, t, m, held)
		if err != nil || !saved.IsZero() {
			return saved, err
		}
	}
	if m.Snapshot == "" {
		return objects.Ref{}, nil
	}
	s, err := n.load(ctx, t, m.Snapshot)
	if err != nil {
		return objects.Ref{}, err
	}
	if s.Kind != provider.Directory {
		return objects.Ref{}, errs.Invalidf("mount", "snapshot %.12s is of a %s; start a sandbox from it instead",
			s.ID, s.Kind)
	}
	m.Snapshot = snapshot.ID(s.ID) // in full
	m.parent = s.ID
	return s.Root, t.DropNote(s.ID, disposableNote)
}

// findVolume is the part of findTree for a volume. The tree is zero if the volume is new.
func (n *Namespace) findVolume(
	ctx context.Context, t *catalog.Tx, m *mount, held *heldName,
) (_ objects.Ref, err error) {
	if held != nil {
		m.volume = held.share()
	} else if m.volume, err = n.lock(ctx, catalog.Volume, m.Volume); err != nil {
		return objects.Ref{}, err
	}
	head, err := m.volume.Head()
	if errors.Is(err, catalog.ErrNotFound) {
		return objects.Ref{}, nil
	}
	if err != nil {
		return objects.Ref{}, err
	}
	s, err := t.Use(head.Snapshot)
	if err != nil {
		return objects.Ref{}, err
	}
	m.saved = s.Root
	m.parent = s.Parent
	m.isPrivate = true
	return s.Root, nil
}

// checkOut makes no directory for a remote engine, which could not see one.
func (s *Sandbox) checkOut(ctx context.Context, t *catalog.Tx, ref objects.Ref) (catalog.Checkout, error) {
	if s.description.Get().Actual.Capabilities.Remote {
		return t.Hold(ctx, ref)
	}
	return t.CheckOut(ctx, ref)
}

// checkOutEmpty gives m a lower tree that is an empty directory of the sandbox's user.
func (s *Sandbox) checkOutEmpty(ctx context.Context, m *mount) error {
	user := s.description.Get().Actual.Guest
	top := provider.Entry{Path: ".", Mode: fs.ModeDir | 0o755, UID: user.UID, GID: user.GID, ModTime: time.Unix(0, 0)}
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		builder := t.NewBuilder()
		if err := builder.Entry(top); err != nil {
			return err
		}
		empty, err := t.Finish(builder, objects.Ref{})
		if err != nil {
			return err
		}
		if err := t.Commit(); err != nil {
			return err
		}
		m.lower, err = s.checkOut(ctx, t, empty)
		return err
	})
}

// attach puts a mount in place. If that succeeds, the mount is the sandbox's to release.
func (s *Sandbox) attach(ctx context.Context, m *mount) error {
	if err := s.prepareToAttach(ctx, m); err != nil {
		return err
	}
	// If a process is running, it may write to the mount as soon as that is there.
	if s.life.LastLiveState().HasCaller() || s.journal.written != nil {
		defer s.unjournalUnlessAdopted(m)
		if err := s.writeJournal(m); err != nil {
			return err
		}
	}
	// If the rest were given up half way, the guest could have a mount that nothing saves.
	ctx, cancel := s.life.Uninterrupted(ctx)
	defer cancel()
	if err := s.guestFiles.Mount(ctx, len(s.mounts)+1, s.forEngine(m)); err != nil {
		if ctx.Err() != nil {
			s.life.Fail(errors.New("the guest did not answer a request to mount"))
		}
		return err
	}
	if err := s.restoreOwners(ctx, m.lower, m.Path); err != nil {
		s.life.Fail(fmt.Errorf("the mount at %s did not get its owners: %w", m.Path, err))
		return err
	}
	s.adopt(m)
	return nil
}

// forEngine returns m as the engine is given it.
func (s *Sandbox) forEngine(m *mount) provider.Mount {
	lower := m.lower.Tree
	return provider.Mount{
		Tree: m.lower.Dir, Source: s.space.Catalog.Source(lower), SourceID: lower.String(), Guest: m.Path,
	}
}

// prepareToAttach gives m a lower tree and a mount point, and gives a new volume its first save.
func (s *Sandbox) prepareToAttach(ctx context.Context, m *mount) error {
	if m.lower.Tree.IsZero() {
		if err := s.checkOutEmpty(ctx, m); err != nil {
			return err
		}
	}
	if m.isInherited {
		if err := s.moveAside(ctx, m.Path); err != nil {
			return err
		}
	}
	if err := s.instance.Files(rootUser).Mkdir(ctx, m.Path, 0o755); err != nil {
		return err
	}
	if m.volume == nil || !m.saved.IsZero() {
		return nil
	}
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return m.record(ctx, t, m.lower.Tree) })
}

const rootUser = "0:0"

// moveAside renames whatever keeps dir from being a directory, so that a save can always be resumed.
func (s *Sandbox) moveAside(ctx context.Context, dir string) error {
	if dir == "/" {
		return nil
	}
	if err := s.moveAside(ctx, path.Dir(dir)); err != nil {
		return err
	}
	files := s.instance.Files(rootUser)
	if info, err := files.Stat(ctx, dir, true); err == nil && info.Mode.IsDir() {
		return nil
	}
	if err := files.Rename(ctx, dir, dir+".displaced-"+s.lease.ID); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// unjournalUnlessAdopted takes a mount that failed out of the journal.
func (s *Sandbox) unjournalUnlessAdopted(m *mount) {
	if slices.Contains(s.mounts, m) {
		return
	}
	if m.volume != nil {
		_ = m.volume.ClearWriter(s.lease.ID) // if the mark stays, the volume's next user waits, and loses nothing
	}
	s.Refresh()
}

// adopt makes a mount that the guest has one of the layers.
func (s *Sandbox) adopt(m *mount) {
	s.showLossesOf(m.volume)
	s.addMount(m)
	if m.volume != nil {
		s.startPeriodicSaves()
	}
}

// EnsureWorkingDir makes the guest's working directory again if a mount has covered it.
func (s *Sandbox) EnsureWorkingDir(ctx context.Context) error {
	dir := s.description.Get().Actual.Guest.Dir
	covers := func(m *mount) bool { return m.Path != dir && tree.Within(m.Path, dir) }
	if !slices.ContainsFunc(s.mounts, covers) {
		return nil
	}
	return s.instance.Files("").Mkdir(ctx, dir, 0o755)
}

// ownersPerRequest bounds one request to the guest.
const ownersPerRequest = 256

// restoreOwners has the guest give a tree at dir the owners that a host without root could
// not. That copies those files up, but the guest's user could not otherwise change them.
func (s *Sandbox) restoreOwners(ctx context.Context, lower catalog.Checkout, dir string) error {
	if !lower.LostOwners || !s.description.Get().Actual.Capabilities.Has(provider.Users) {
		return nil
	}
	if reader, ok := s.guestFiles.(tree.OwnerMarkReader); ok && reader.ReadsOwnerMarks() && lower.HasOwnerMarks {
		return nil
	}
	var owned []provider.Entry
	collect := func(e provider.Entry) error {
		if e.UID != 0 || e.GID != 0 {
			owned = append(owned, provider.Entry{Path: path.Join(dir, e.Path), Mode: e.Mode, UID: e.UID, GID: e.GID})
		}
		return nil
	}
	err := s.space.Catalog.Do(ctx, func(t *catalog.Tx) error {
		top, err := t.Top(lower.Tree)
		if err != nil {
			return err
		}
		return t.Entries(ctx, top, collect)
	})
	if err != nil {
		return err
	}
	for batch := range slices.Chunk(owned, ownersPerRequest) {
		if err := s.guestFiles.Chown(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

package persist

import (
	"cmp"
	"fmt"
	"reflect"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A journal is all that another process needs in order to save what a sandbox's engine has left.
// It exists only while that is wanted, so its file is also the engine's [provider.Config.KeepMark].
type journal struct {
	// Boot tells a salvage whether the host has restarted since.
	Boot string `json:"boot"`
	// Listing is zero in a lease of version 1.
	Listing  description.Listing  `json:"listing,omitzero"`
	Settings description.Settings `json:"settings"`
	ImageID  string               `json:"imageId,omitzero"`
	// Layers has the root, and then each of Settings.Mounts.
	Layers []journaledLayer `json:"layers"`
	// IsMounting says that the engine may not have the last layer yet.
	IsMounting bool `json:"mounting,omitzero"`
	// Fingerprints, sealed, are those of the secret values that the guest is known to have had.
	Fingerprints []byte `json:"fingerprints,omitempty"`
	// Keep is how much of an ephemeral sandbox is saved under its reserved name.
	Keep provider.Persistence `json:"keep,omitzero"`
}

type journaledLayer struct {
	Lower  objects.Ref `json:"lower,omitzero"`
	Parent string      `json:"parent,omitzero"`
}

// The journal is written twice, so that damage to one file does not cost the guest's files.
const (
	journalNote     = state.Note[journal]("journal.json")
	journalCopyNote = state.Note[journal]("journal-copy.json")
)

// readJournal returns a journal whose layers match its mounts, or else the zero value.
func readJournal(lease *state.Lease) (_ journal, found bool) {
	if !journalNote.Exists(lease) {
		return journal{}, false
	}
	for _, note := range []state.Note[journal]{journalNote, journalCopyNote} {
		if j, ok := note.Read(lease); ok && len(j.Layers) == 1+len(j.Settings.Mounts) {
			return j, true
		}
	}
	return journal{}, false
}

// listingOr returns the journal's listing, or else the lease's own.
func (j journal) listingOr(lease *state.Lease) description.Listing {
	if j.Listing.ID != "" {
		return j.Listing
	}
	listed, _ := listingNote.Read(lease) // without one, the sandbox never started
	return listed
}

// providerOr returns the provider that the journal names, or else the one that the lease's record does.
func (j journal) providerOr(lease *state.Lease) string {
	return cmp.Or(j.Listing.Provider, lease.Record.Provider)
}

func (j journal) lowerTrees() (trees []objects.Ref) {
	for _, layer := range j.Layers {
		if !layer.Lower.IsZero() {
			trees = append(trees, layer.Lower)
		}
	}
	return trees
}

// journalState is what a sandbox has made durable, so that nothing is written twice.
type journalState struct {
	// written is nil while there is no journal, and names are those that have been marked for it.
	written *journal
	names   []*heldName
	// fingerprints are those of secrets.
	secrets      map[string][]string
	fingerprints []byte
}

// sync brings the lease up to date: the listing, the reserved name and the journal.
func (s *Sandbox) sync() error {
	s.Publish()
	s.reserveNameIfWanted()
	if s.hasVolatileRoot() {
		s.startPeriodicSaves()
	}
	return s.WriteJournal()
}

// Refresh brings the lease up to date after a change that a salvage can do without. It only logs a failure.
func (s *Sandbox) Refresh() {
	if err := s.sync(); err != nil {
		s.warnOfJournal(err)
	}
}

func (s *Sandbox) warnOfJournal(err error) {
	s.options().Logger.Warn("cannot update a sandbox's journal", "id", s.lease.ID, "error", err)
}

// WriteJournal makes durable all that a salvage needs.
func (s *Sandbox) WriteJournal() error { return s.writeJournal(nil) }

// writeJournal is WriteJournal with a mount that is about to be attached, if mounting is set.
func (s *Sandbox) writeJournal(mounting *mount) error {
	names, mounts := s.names(), s.mounts
	if mounting != nil {
		mounts = append(slices.Clip(mounts), mounting)
		if mounting.volume != nil {
			names = append(names, mounting.volume)
		}
	}
	if len(names) == 0 {
		return s.removeJournal()
	}
	if err := s.storeJournal(names, mounts); err != nil {
		return fmt.Errorf("prepare to save the sandbox after a crash: %w", err)
	}
	return nil
}

func (s *Sandbox) storeJournal(names []*heldName, mounts []*mount) error {
	if err := s.copyPoolTreesForSalvage(); err != nil {
		return err
	}
	j, err := s.newJournal(mounts)
	if err != nil {
		return err
	}
	last := s.journal.written
	hasSameFiles := last != nil && slices.Equal(names, s.journal.names) &&
		slices.Equal(j.lowerTrees(), last.lowerTrees())
	if hasSameFiles && reflect.DeepEqual(j, *last) {
		return nil
	}
	s.journal.written = nil // until all is known to be written

	// Syncs that wait together share the filesystem's commits.
	var writes errgroup.Group
	writes.Go(func() error { return journalNote.WriteDurably(s.lease, j) })
	writes.Go(func() error { return journalCopyNote.WriteDurably(s.lease, j) })
	if !hasSameFiles {
		writes.Go(s.lease.Sync)
		writes.Go(func() error { return s.holdCheckouts(mounts) })
		writes.Go(func() error { return hostfs.SyncDir(s.space.Catalog.Dir()) })
		writes.Go(func() error { return hostfs.SyncDir(s.space.store.namespacesDir()) })
	}
	if err := writes.Wait(); err != nil {
		return err
	}
	// A name's writer mark comes last, since a mark without a journal means that files were lost.
	if !hasSameFiles {
		for _, name := range names {
			writes.Go(func() error { return name.SetWriter(s.lease.ID, j.lowerTrees()) })
		}
		if err := writes.Wait(); err != nil {
			return err
		}
	}
	s.journal.written, s.journal.names = &j, names
	return nil
}

// copyPoolTreesForSalvage has the owner's store hold the lower trees of a name, since recovery knows nothing of the
// pool.
func (s *Sandbox) copyPoolTreesForSalvage() error {
	if s.poolTrees == nil || s.name == nil && s.wantedReserved() == nil {
		return nil
	}
	ctx, cancel := lifecycle.SaveContext(s.life.Context(), s.options().SaveTimeout)
	defer cancel()
	return s.space.Catalog.Do(ctx, func(t *catalog.Tx) error { return s.copyPoolTrees(ctx, t) })
}

// holdCheckouts keeps the lower trees' directories for as long as the engine's files exist, which refer to them.
func (s *Sandbox) holdCheckouts(mounts []*mount) error {
	checkouts := append([]catalog.Checkout{s.base}, s.copiedFromPool...)
	for _, m := range mounts {
		checkouts = append(checkouts, m.lower)
	}
	return catalog.HoldFor(s.lease.ID, checkouts...)
}

func (s *Sandbox) newJournal(mounts []*mount) (journal, error) {
	fingerprints, err := s.sealFingerprints()
	if err != nil {
		return journal{}, err
	}
	d := s.description.Get()
	d.Losses = nil // they are the last save's
	d.Settings.Mounts = nil
	layers := []journaledLayer{{s.base.Tree, s.parent}}
	for _, m := range mounts {
		d.Settings.Mounts = append(d.Settings.Mounts, m.Mount)
		layers = append(layers, journaledLayer{m.lower.Tree, m.parent})
	}
	return journal{
		Boot:         hostfs.BootID(),
		Listing:      d.Listing(s.life.LastLiveState()),
		Settings:     d.Settings,
		ImageID:      d.Actual.Guest.ImageID,
		Layers:       layers,
		IsMounting:   len(mounts) > len(s.mounts),
		Fingerprints: fingerprints,
		Keep:         s.reserved.level,
	}, nil
}

// sealFingerprints returns the same bytes until the secrets in the guest change.
func (s *Sandbox) sealFingerprints() ([]byte, error) {
	secrets := s.secrets.SecretsInGuest()
	hasNew := len(secrets) > 0 && !reflect.DeepEqual(secrets, s.journal.secrets)
	if hasNew || s.journal.fingerprints == nil && len(s.origin.Inherited.Prints) > 0 {
		sealed, err := s.space.Catalog.SealFingerprints(secrets, s.origin.Inherited)
		if err != nil {
			return nil, err
		}
		s.journal.secrets, s.journal.fingerprints = secrets, sealed
	}
	return s.journal.fingerprints, nil
}

// removeJournal tells the engine that it need leave nothing behind.
func (s *Sandbox) removeJournal() error {
	s.journal.written = nil
	return journalNote.Remove(s.lease)
}

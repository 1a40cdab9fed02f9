package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"reflect"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A journal is all that another process needs in order to save what a sandbox's
// engine has left. It exists only while that is wanted, so it is also the engine's
// [provider.Config.KeepMark].
type journal struct {
	// Boot tells a salvage whether the host has restarted since.
	Boot string `json:"boot"`
	// Listing is zero in a lease of version 1.
	Listing  Listing          `json:"listing,omitzero"`
	Settings settings         `json:"settings"`
	ImageID  string           `json:"imageId,omitzero"`
	Layers   []journaledLayer `json:"layers"`
	// IsMounting says that the engine may not have the last layer yet.
	IsMounting bool `json:"mounting,omitzero"`
	// Fingerprints are those of the values of [Cmd.Secrets] that the guest was given, sealed.
	Fingerprints []byte `json:"fingerprints,omitempty"`
	// Keep is how much of an ephemeral sandbox is saved under its spare name.
	Keep Persistence `json:"keep,omitzero"`
}

// A journaledLayer is the root, or one of Settings.Mounts.
type journaledLayer struct {
	Lower  objects.Ref `json:"lower,omitzero"`
	Parent string      `json:"parent,omitzero"`
}

// The journal is written twice, so that damage to one file does not cost the guest's files.
const (
	journalNote     = state.Note[journal]("journal.json")
	journalCopyNote = state.Note[journal]("journal-copy.json")
)

// readJournal returns one whose layers match its mounts, or else the zero value.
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
func (j journal) listingOr(lease *state.Lease) Listing {
	if j.Listing.ID != "" {
		return j.Listing
	}
	listed, _ := listingNote.Read(lease) // without one, it never started
	return listed
}

// providerOr returns the provider that the journal names, or else the one that the lease's record does.
func (j journal) providerOr(recorded string) string { return cmp.Or(j.Listing.Provider, recorded) }

func (j journal) lowerTrees() (trees []objects.Ref) {
	for _, layer := range j.Layers {
		if !layer.Lower.IsZero() {
			trees = append(trees, layer.Lower)
		}
	}
	return trees
}

// names lists what the sandbox has claimed. It needs the lock or the turn.
func (b *box) names() (names []*nameLock) {
	if b.name != nil {
		names = append(names, b.name)
	}
	if spare := b.wantedSpare(); spare != nil {
		names = append(names, spare)
	}
	for _, m := range b.mounts {
		if m.volume != nil {
			names = append(names, m.volume)
		}
	}
	return names
}

// isTainted says that the guest may hold one of [Cmd.Secrets].
func (b *box) isTainted() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.info.Marked || len(b.late) > 0
}

// note brings the lease up to date, in the sandbox's turn, after a change that a salvage can do without.
func (b *box) note() {
	if err := b.prepareSalvage(); err != nil {
		b.shared.cfg.Logger.Warn("cannot update a sandbox's journal", "id", b.info.ID, "error", err)
	}
}

// prepareSalvage is like note, for a change that must not go ahead unless it is journaled.
func (b *box) prepareSalvage() error {
	b.publish()
	b.takeSpareForWorkspace()
	if b.hasVolatileRoot() {
		b.scheduleSaves()
	}
	return b.journalSecrets(b.late)
}

// journalSecrets journals the sandbox with the values of [Cmd.Secrets] in late, before the guest gets them.
func (b *box) journalSecrets(late map[string][]string) error { return b.writeJournal(late, nil) }

// writeJournal makes durable all that a salvage needs. mounting, if set, is a mount that is about to be attached.
func (b *box) writeJournal(late map[string][]string, mounting *mount) error {
	names, mounts := b.names(), b.mounts
	if mounting != nil {
		mounts = append(slices.Clone(mounts), mounting)
		if mounting.volume != nil {
			names = append(names, mounting.volume)
		}
	}
	if len(names) == 0 {
		return b.removeJournal()
	}
	if err := b.borrowForSalvage(); err != nil {
		return fmt.Errorf("prepare to save the sandbox after a crash: %w", err)
	}
	j, err := b.newJournal(late, mounts)
	if err == nil {
		j.IsMounting = mounting != nil
		err = b.storeJournal(j, names, mounts)
	}
	if err != nil {
		return fmt.Errorf("prepare to save the sandbox after a crash: %w", err)
	}
	return nil
}

func (b *box) newJournal(late map[string][]string, mounts []*mount) (j journal, err error) {
	j = journal{Boot: hostfs.BootID(), Listing: b.listing(), ImageID: b.info.ImageID, Keep: b.keepLevel}
	j.Listing.Losses = nil // they are the last save's
	if j.Settings, err = b.settings(); err != nil {
		return j, err
	}
	j.Settings.Mounts, j.Layers = nil, []journaledLayer{{b.base.Tree, b.parent}}
	for _, m := range mounts {
		j.Settings.Mounts = append(j.Settings.Mounts, m.Mount)
		j.Layers = append(j.Layers, journaledLayer{m.lower.Tree, m.parent})
	}
	j.Listing.Volumes = volumesOf(j.Settings.Mounts)

	late = b.seen.pinnedOver(late) // and the egress secrets that a scan has found in the guest
	if len(late) > 0 && !reflect.DeepEqual(late, b.journaled.late) {
		sealed, err := b.manager().space.catalog.SealFingerprints(late)
		if err != nil {
			return j, err
		}
		b.journaled.late, b.journaled.fingerprints = cloneValues(late), sealed
	}
	j.Fingerprints = b.journaled.fingerprints
	return j, nil
}

func cloneValues(secrets map[string][]string) map[string][]string {
	clone := map[string][]string{}
	for name, values := range secrets {
		clone[name] = slices.Clone(values)
	}
	return clone
}

// journaled is what a sandbox has made durable, so that nothing is written twice.
type journaled struct {
	// last is nil while there is no journal.
	last  *journal
	names []*nameLock
	// fingerprints are those of late.
	late         map[string][]string
	fingerprints []byte
}

func (b *box) storeJournal(j journal, names []*nameLock, mounts []*mount) error {
	last := b.journaled.last
	hasSameFiles := last != nil && slices.Equal(names, b.journaled.names) && slices.Equal(j.lowerTrees(), last.lowerTrees())
	if hasSameFiles && reflect.DeepEqual(j, *last) {
		return nil
	}
	b.journaled.last = nil // until all is known to be written

	// Syncs that wait together share the filesystem's commits.
	var writes errgroup.Group
	writes.Go(func() error { return journalNote.WriteDurably(b.lease, j) })
	writes.Go(func() error { return journalCopyNote.WriteDurably(b.lease, j) })
	if !hasSameFiles {
		checkouts := append([]catalog.Checkout{b.base}, b.borrowed...)
		for _, m := range mounts {
			checkouts = append(checkouts, m.lower)
		}
		store := b.manager().space.catalog.Dir()
		writes.Go(b.lease.Sync)
		writes.Go(func() error { return catalog.KeepFor(b.lease.ID, checkouts...) })
		writes.Go(func() error { return errors.Join(hostfs.SyncDir(store), hostfs.SyncDir(b.shared.storesDir())) })
	}
	if err := writes.Wait(); err != nil {
		return err
	}
	// A name's mark comes last, since a mark without a journal means that files were lost.
	if !hasSameFiles {
		for _, name := range names {
			writes.Go(func() error { return name.SetWriter(b.lease.ID, j.lowerTrees()) })
		}
	}
	if err := writes.Wait(); err != nil {
		return err
	}
	b.journaled.last, b.journaled.names = &j, names
	return nil
}

// removeJournal tells the engine that it need leave nothing behind.
func (b *box) removeJournal() error {
	b.journaled.last = nil
	return journalNote.Remove(b.lease)
}

// clearWriters tells the sandbox's names that nothing more is to come from it.
func (b *box) clearWriters() (err error) {
	for _, name := range b.names() {
		err = errors.Join(err, name.ClearWriter(b.lease.ID))
	}
	return err
}

// cancelSalvage is for a sandbox that has nothing left to save.
func (b *box) cancelSalvage() {
	b.isSaved = true
	if b.reasonToKeepRemains != nil {
		return // until endLease has noted the remains, only the marks and the journal keep them
	}
	_ = b.clearWriters()  // a mark that stays only makes the name's next user look for more
	_ = b.removeJournal() // it would only make the end slower
}

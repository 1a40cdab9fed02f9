package sandbox

import (
	"errors"
	"slices"

	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/internal/objects"
	"github.com/sandbox/sandbox/internal/state"
)

// A journal is all that another process needs in order to save what a sandbox's
// engine has left. It exists only while that is wanted, so it is also the engine's
// [provider.Config.KeepMark].
type journal struct {
	Boot     string           `json:"boot"`
	Settings settings         `json:"settings"`
	ImageID  string           `json:"imageId,omitzero"`
	Layers   []journaledLayer `json:"layers"`
}

// A journaledLayer is the root, or one of Settings.Mounts.
type journaledLayer struct {
	Lower  objects.Ref `json:"lower,omitzero"`
	Parent string      `json:"parent,omitzero"`
}

const journalNote = state.Note[journal]("journal.json")

// names lists what the sandbox has claimed. It needs the lock or the turn.
func (b *box) names() (names []*nameLock) {
	if b.name != nil {
		names = append(names, b.name)
	}
	for _, m := range b.mounts {
		if m.volume != nil {
			names = append(names, m.volume)
		}
	}
	return names
}

// isTainted says that the files may hold a secret which another process could not look for.
func (b *box) isTainted() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.info.Marked || len(b.late) > 0
}

// note brings the lease up to date, in the sandbox's turn. If it fails, a crash costs
// what is not saved, since a journal that is out of date must not be acted on.
func (b *box) note() {
	b.publish()
	if len(b.names()) == 0 {
		return
	}
	if err := b.writeJournal(); err != nil {
		b.shared.cfg.Logger.Warn("cannot prepare for a crash", "id", b.info.ID, "error", errors.Join(err, journalNote.Remove(b.lease)))
	}
}

func (b *box) writeJournal() error {
	kept, err := b.settings()
	j := journal{Boot: hostfs.BootID(), Settings: kept, ImageID: b.info.ImageID, Layers: []journaledLayer{{b.base.Tree, b.parent}}}
	lowers := []objects.Ref{b.base.Tree}
	for _, m := range b.mounts {
		j.Layers, lowers = append(j.Layers, journaledLayer{m.lower.Tree, m.parent}), append(lowers, m.lower.Tree)
	}
	lowers = slices.DeleteFunc(lowers, objects.Ref.IsZero)
	for _, name := range b.names() {
		err = errors.Join(err, name.SetWriter(b.lease.ID, lowers))
	}
	if err != nil || b.isTainted() {
		return err
	}
	return journalNote.Write(b.lease, j)
}

// clearWriters tells the sandbox's names that nothing more is to come from it.
func (b *box) clearWriters() {
	for _, name := range b.names() {
		name.ClearWriter(b.lease.ID)
	}
}

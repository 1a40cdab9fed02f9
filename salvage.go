package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/hostfs"
	"github.com/sandbox/sandbox/provider"
)

var errNoJournal = errors.New("its files were not kept, since it was given a secret or its disk was full")

// salvage saves the files of a sandbox that has ended, from what its engine left.
// The lease must be reclaimed before it, and again after.
func (b *box) salvage(ctx context.Context) (shortfall, err error) {
	ctx, done := b.shared.observe(ctx, "salvage", b.attributes()...)
	defer done(&err)
	engine, ok := b.engine.Provider.(provider.Salvager)
	if _, found := journalNote.Read(b.lease); !found {
		return nil, errNoJournal
	} else if !ok {
		return nil, fmt.Errorf("%s leaves no files behind: %w", b.info.Provider, errors.ErrUnsupported)
	}
	ctx, cancel := b.saveContext(ctx)
	defer cancel()
	remains, err := engine.Salvage(ctx, b.lease.ID, b.lease.Dirs)
	if err == nil {
		b.changes, b.hasEnded = remains.Changes, true
		shortfall, err = b.saveWhatCanBe(ctx, min(b.info.Persistence, Filesystem))
		if closeErr := remains.Close(); err != nil {
			err = errors.Join(err, closeErr)
		}
	}
	if err == nil && b.info.Persistence == Memory && b.hasLostMemory {
		shortfall = errors.Join(shortfall, fmt.Errorf("%w whole, but only its files: its processes had ended", ErrNotSaved))
	}
	if err != nil {
		return nil, err
	}
	return shortfall, nil
}

// isAsSaved reports whether the name's last save has the files that were read, and processes too.
func (r *reading) isAsSaved() bool {
	head, _ := r.box.name.Head() // without one, nothing is as saved
	last, err := r.Load(head.Snapshot)
	if err != nil || last.Memory == nil || last.Root != r.layers[0] || len(last.Mounts) != len(r.box.mounts) {
		return false
	}
	for i, mount := range last.Mounts {
		if mount.Tree != r.layers[i+1] {
			return false
		}
	}
	return true
}

// giveUp explains a salvage that failed, and moves what the engine had left out of the lease, which is about to go.
func (b *box) giveUp(cause error) error {
	if cause == nil {
		return nil
	}
	failure := fmt.Errorf("%w, so its last save stands: %w", ErrNotSaved, cause)
	if b.saveErr != nil && b.saveErr.Error() != cause.Error() {
		failure = fmt.Errorf("%w, so its last save stands: %w; then %w", ErrNotSaved, b.saveErr, cause)
	}
	if errors.Is(cause, errNoJournal) || errors.Is(cause, errors.ErrUnsupported) || errors.Is(cause, fs.ErrNotExist) {
		return failure
	}
	dir := b.manager().unsavedDir(b.names()[0].Kind, b.names()[0].Name)
	if err := cmp.Or(os.MkdirAll(filepath.Dir(dir), 0o700), hostfs.RemoveAll(dir), os.Rename(b.lease.Dirs.Work, dir)); err != nil {
		return errors.Join(failure, err)
	}
	return fmt.Errorf("%w; what its engine had written is kept in %s", failure, dir)
}

// unsavedDir holds the work directory of the last of a name's sandboxes that could not be saved.
func (m *Manager) unsavedDir(kind, name string) string {
	return filepath.Join(m.state.Path, "unsaved", catalog.FileName("in", m.space.name)+"+"+catalog.FileName(kind, name))
}

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A nothingLeftError is a salvage that failed because there are no files to keep.
type nothingLeftError struct{ error }

func (e nothingLeftError) Unwrap() error { return e.error }

var (
	errNoJournal      = nothingLeftError{errors.New("its engine was not told to keep its files")}
	errDamagedJournal = errors.New("the journal that describes its files is damaged")
)

// salvage saves the files of a sandbox that has ended, from what its engine left.
// The lease must be reclaimed before it, and again after.
func (b *box) salvage(ctx context.Context) (shortfall, err error) {
	ctx, done := b.shared.observe(ctx, "salvage", b.attributes()...)
	defer done(&err)
	j, found := readJournal(b.lease)
	if !found && journalNote.Exists(b.lease) {
		return nil, errDamagedJournal
	}
	b.useSpare(ctx)
	if !found {
		return nil, errNoJournal
	}
	b.hasRestarted = j.Boot != hostfs.BootID()
	ctx, cancel := b.saveContext(ctx)
	defer cancel()
	remains, err := b.openRemains(ctx, j)
	if err != nil {
		return nil, err
	}
	b.hasEnded = true
	shortfall, err = b.saveWhatCanBe(ctx, min(b.info.Persistence, Filesystem), true)
	if errors.Is(err, provider.ErrNothingLeft) && b.findLostRoot(ctx) {
		shortfall, err = b.saveWhatCanBe(ctx, Filesystem, true)
		shortfall = errors.Join(shortfall, fmt.Errorf("%w whole, but only its mounts: %w", ErrNotSaved, b.lostRoot))
	}
	closeErr := remains.Close()
	if err != nil {
		return nil, errors.Join(err, closeErr)
	}
	if b.info.Persistence == Memory && b.hasLostMemory {
		shortfall = errors.Join(shortfall, fmt.Errorf("%w whole, but only its files: its processes had ended", ErrNotSaved))
	}
	return shortfall, nil
}

// openRemains has b.changes read what the engine left.
func (b *box) openRemains(ctx context.Context, j journal) (_ provider.Remains, err error) {
	engine, ok := b.engine.Provider.(provider.Salvager)
	if !ok {
		return nil, nothingLeftError{fmt.Errorf("%s leaves no files behind: %w", b.info.Provider, errors.ErrUnsupported)}
	}
	if len(j.Fingerprints) > 0 && len(b.late) == 0 { // an owner that lives has the values themselves
		if b.fingerprints, err = b.manager().space.catalog.OpenFingerprints(j.Fingerprints); err != nil {
			return nil, err
		}
	}
	remains, err := engine.Salvage(ctx, b.lease.ID, b.lease.Dirs)
	if errors.Is(err, provider.ErrNothingLeft) {
		return nil, nothingLeftError{err}
	}
	if err != nil {
		return nil, err
	}
	b.changes = remains.Changes
	last := len(j.Layers) - 1
	if j.IsMounting && remains.Changes(ctx, map[int]provider.TreeWriter{last: new(merkle.Census)}) != nil {
		b.changes = func(ctx context.Context, layers map[int]provider.TreeWriter) error {
			layers = maps.Clone(layers)
			delete(layers, last) // the engine had not attached it, so it has no changes
			return remains.Changes(ctx, layers)
		}
	}
	return remains, nil
}

// findLostRoot reports whether a name's root went with its engine, as [provider.Info.VolatileRoot] allows.
func (b *box) findLostRoot(ctx context.Context) bool {
	if b.name == nil || b.info.Persistence < Filesystem {
		return false
	}
	if err := b.changes(ctx, map[int]provider.TreeWriter{0: new(merkle.Census)}); errors.Is(err, provider.ErrNothingLeft) {
		b.lostRoot = err
	}
	return b.lostRoot != nil
}

// takeRootAsSaved has the name's last save stand in for a root that was lost, and returns the loss.
func (r *reading) takeRootAsSaved() (loss string, _ error) {
	head, err := r.box.name.Head()
	if err != nil {
		return "", err
	}
	last, err := r.Load(head.Snapshot)
	if err != nil {
		return "", err
	}
	r.layers[0] = last.Root
	return describeFallback(r.box.name, last.Created, "all but its mounts ended with its engine"), nil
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

// endLease follows the last attempt to save a sandbox, whose error is failure. It tells each name
// that went back to an older save, and then deletes the lease or keeps it among the remains.
// The result says what became of files that were not saved. ended is why the sandbox ended.
// releaseNames, if set, is called while their marks still make whoever takes one wait for the lease.
func (b *box) endLease(ctx context.Context, failure, ended error, releaseNames func()) (outcome, err error) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), reclaimTimeout)
	defer cancel()
	reason := b.reasonToKeepRemains
	if failure != nil {
		reason = failure
		outcome = fmt.Errorf("%w, so its last save stands: %w", ErrNotSaved, failure)
		if b.saveErr != nil && b.saveErr.Error() != failure.Error() {
			outcome = fmt.Errorf("%w, so its last save stands: %w; then %w", ErrNotSaved, b.saveErr, failure)
		}
	}
	_, isNothingLeft := errors.AsType[nothingLeftError](failure)
	keepsRemains := reason != nil && !isNothingLeft

	var record remainsRecord
	if keepsRemains {
		record = b.describeRemains(reason)
		if err := remainsNote.WriteDurably(b.lease, record); err != nil {
			b.lease.Abandon() // which needs no room on the disk, and the names' next use tries again
			if failure != nil {
				outcome = fmt.Errorf("%w yet, and will be tried again: %w", ErrNotSaved, failure)
			}
			return outcome, fmt.Errorf("keep the files of sandbox %s: %w", b.lease.ID, err)
		}
	}
	// A name that cannot be told keeps its mark, which its next user takes for a loss.
	settled := slices.DeleteFunc(b.names(), func(name *nameLock) bool {
		hasFallenBack := failure != nil && !b.lastSaves[name].isFinal
		return hasFallenBack && b.tellOfFallback(ctx, name, failure, ended, keepsRemains) != nil
	})
	if releaseNames != nil {
		releaseNames()
	}
	for _, name := range settled {
		err = errors.Join(err, name.ClearWriter(b.lease.ID))
	}
	if !keepsRemains {
		return outcome, errors.Join(err, b.lease.Remove())
	}
	dir, moveErr := b.shared.keepRemains(ctx, b.lease)
	if moveErr != nil {
		return outcome, errors.Join(err, moveErr)
	}
	if b.isTainted() || len(b.fingerprints.Prints) > 0 || len(b.journaled.fingerprints) > 0 {
		dir += ", unencrypted and perhaps with a secret; remove the remains once you have their files"
	}
	if outcome == nil {
		return fmt.Errorf("what its engine had written is kept in %s", dir), err
	}
	return fmt.Errorf("%w; what its engine had written is kept in %s", outcome, dir), err
}

func (b *box) tellOfFallback(ctx context.Context, name *nameLock, failure, ended error, keepsRemains bool) error {
	why := fmt.Sprintf("%.800v", failure)
	if !errors.Is(ended, ErrClosed) {
		why = fmt.Sprintf("%.400v, and then %s", ended, why)
	}
	if keepsRemains {
		why += "; those files are kept as the unsaved remains " + b.lease.ID
	}
	loss, err := b.manager().noteFallback(ctx, name, why)
	if loss != "" {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.addLossesLocked([]string{loss})
	}
	return err
}

// mustWait reports whether a salvage failed only for now, so that its lease is to be left as it is.
func mustWait(ctx context.Context, err error) bool {
	return err != nil && ctx.Err() != nil || errors.Is(err, catalog.ErrNotShared)
}

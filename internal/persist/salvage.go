package persist

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
)

var (
	errNoJournal      = emptyLeaseError{errors.New("the engine was not told to keep the sandbox's files")}
	errDamagedJournal = errors.New("the journal that describes the sandbox's files is damaged")
	errNotSavedYet    = fmt.Errorf("%w yet, and will be tried again", errs.ErrNotSaved)
)

// An emptyLeaseError is a salvage that failed because the engine left no layer at all.
// After any other failure the lease is kept among the remains.
type emptyLeaseError struct{ error }

func (e emptyLeaseError) Unwrap() error { return e.error }

// salvageFacts are what a salvage has found out about the sandbox's end.
type salvageFacts struct {
	// hostRestarted says that the host has restarted since the guest ran.
	hostRestarted bool
	// lostRoot, if set, is why the engine left no layer 0.
	lostRoot error
	// replacedMemory says that a sandbox with memory persistence has been given a save without memory.
	replacedMemory bool
}

// isPostponed reports whether a salvage failed only for now, so that its lease is to be left as it is.
func isPostponed(ctx context.Context, failure error) bool {
	return failure != nil && ctx.Err() != nil || errors.Is(failure, catalog.ErrNotShared)
}

// salvageFiles saves the files of a sandbox that has ended, from what its engine left. The lease must
// be reclaimed before it, and again after. shortfall says what a salvage that succeeded has left out.
func (l *layerSet) salvageFiles(ctx context.Context, secrets secretSource) (shortfall, err error) {
	ctx, endSpan := l.options().Telemetry.Begin(ctx, "salvage", telemetry.Attributes(l.lease.ID, l.engine.Name())...)
	defer endSpan(&err)
	j, found := readJournal(l.lease)
	if !found && journalNote.Exists(l.lease) {
		return nil, errDamagedJournal
	}
	l.useReservedName(ctx)
	if !found {
		return nil, errNoJournal
	}
	ctx, cancel := lifecycle.SaveContext(ctx, l.options().SaveTimeout)
	defer cancel()
	left, err := openLeftovers(ctx, l.engine, l.lease, j)
	if err != nil {
		return nil, err
	}
	s := &saver{
		layerSet: l,
		changes:  left.Changes,
		secrets:  secrets,
		isLast:   func() bool { return true },
		salvage:  &salvageFacts{hostRestarted: j.Boot != hostfs.BootID()},
	}
	shortfall, err = s.saveLeftovers(ctx)
	closeErr := left.Close()
	if err != nil {
		return nil, errors.Join(err, closeErr)
	}
	return shortfall, nil
}

func (s *saver) saveLeftovers(ctx context.Context) (shortfall, err error) {
	shortfall, err = s.saveWhatCanBe(ctx, min(s.persistence(), provider.Filesystem), true)
	if errors.Is(err, provider.ErrNothingLeft) && s.findLostRoot(ctx) {
		shortfall, err = s.saveWhatCanBe(ctx, provider.Filesystem, true)
		onlyMounts := fmt.Errorf("%w whole, but only its mounts: %w", errs.ErrNotSaved, s.salvage.lostRoot)
		shortfall = errors.Join(shortfall, onlyMounts)
	}
	if err == nil && s.salvage.replacedMemory {
		shortfall = errors.Join(shortfall, fmt.Errorf("%w: the sandbox's processes had ended", errOnlyFiles))
	}
	return shortfall, err
}

// openLeftovers opens the layers that an engine left in a lease. The provider contract calls any
// such layers Remains. In this package they are leftovers, and become remains only if they cannot be saved.
func openLeftovers(ctx context.Context, e *engine.Engine, lease *state.Lease, j journal) (provider.Remains, error) {
	salvager, ok := e.Provider.(provider.Salvager)
	if !ok {
		return nil, emptyLeaseError{fmt.Errorf("%s cannot salvage files: %w", e.Name(), errors.ErrUnsupported)}
	}
	left, err := salvager.Salvage(ctx, lease.ID, lease.Dirs)
	if errors.Is(err, provider.ErrNothingLeft) {
		return nil, emptyLeaseError{err}
	}
	if err != nil {
		return nil, err
	}
	last := len(j.Layers) - 1
	if j.IsMounting && !canRead(ctx, left, last) {
		return withoutLayer{left, last}, nil
	}
	return left, nil
}

func canRead(ctx context.Context, left provider.Remains, layer int) bool {
	return left.Changes(ctx, map[int]provider.TreeWriter{layer: new(merkle.Census)}) == nil
}

// withoutLayer shows no changes in a layer that was journaled, but that the engine had not attached yet.
type withoutLayer struct {
	provider.Remains
	layer int
}

func (w withoutLayer) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	layers = maps.Clone(layers)
	delete(layers, w.layer)
	return w.Remains.Changes(ctx, layers)
}

// findLostRoot reports whether a name's root went with its engine, as [provider.Info.VolatileRoot] allows.
func (s *saver) findLostRoot(ctx context.Context) bool {
	if s.name == nil || s.persistence() < provider.Filesystem {
		return false
	}
	err := s.changes(ctx, map[int]provider.TreeWriter{0: new(merkle.Census)})
	if !errors.Is(err, provider.ErrNothingLeft) {
		return false
	}
	s.salvage.lostRoot = err
	return true
}

// useSavedRoot has the name's last save stand in for a root that was lost, and returns the loss.
func (r *saveTx) useSavedRoot() (loss string, _ error) {
	last, err := r.lastSaveOf(r.name)
	if err != nil {
		return "", err
	}
	r.trees[0] = last.Root
	return describeFallback(r.name, last.Created, "all but its mounts ended with its engine"), nil
}

// matchesMemorySave reports whether the name's last save has the very files that were read, and processes too.
func (r *saveTx) matchesMemorySave() bool {
	last, err := r.lastSaveOf(r.name)
	if err != nil || last.Memory == nil || last.Root != r.trees[0] || len(last.Mounts) != len(r.mounts) {
		return false
	}
	for i, m := range last.Mounts {
		if m.Tree != r.trees[i+1] {
			return false
		}
	}
	return true
}

// hasOtherRights reports whether the sandbox's privileges or binds differ from those that its name has stored.
// Then a salvage must save although no file has changed, or the next resume would get back what was taken away.
func (l *layerSet) hasOtherRights() bool {
	var stored description.Settings
	head, err := l.name.Head()
	if err != nil || json.Unmarshal(head.Settings, &stored) != nil {
		return true
	}
	now := l.description.Get().Settings
	return stored.AllowNewPrivileges != now.AllowNewPrivileges || stored.HasContainers() != now.HasContainers() ||
		!slices.Equal(stored.Binds, now.Binds)
}

// An ending is how a sandbox ended, for endLease.
type ending struct {
	// cause is why the sandbox ended, and failure, if set, why its salvage failed.
	cause, failure error
	secrets        secretSource
	// releaseNames, if set, is called while the writer marks still make whoever takes a name wait for the lease.
	releaseNames func()
}

// endLease follows the last attempt to save a sandbox. It tells each name that went back to an older save, and then
// deletes the lease or keeps it among the remains. outcome says what became of files that were not saved.
func (l *layerSet) endLease(ctx context.Context, end ending) (outcome, err error) {
	ctx, cancel := engine.CleanupContext(ctx)
	defer cancel()
	outcome = l.describeFailure(end.failure)
	reason := cmp.Or(end.failure, l.reasonToKeepRemains)
	_, isEmpty := errors.AsType[emptyLeaseError](end.failure)
	keepsRemains := reason != nil && !isEmpty
	if keepsRemains {
		if err := remainsNote.WriteDurably(l.lease, l.describeRemains(reason)); err != nil {
			l.lease.Abandon() // which needs no room on the disk, and the names' next use tries again
			if end.failure != nil {
				outcome = errs.Wrap(errNotSavedYet, end.failure)
			}
			return outcome, fmt.Errorf("keep the files of sandbox %s: %w", l.lease.ID, err)
		}
	}
	err = l.settleNames(ctx, end, keepsRemains)
	if !keepsRemains {
		return outcome, errors.Join(err, l.lease.Remove())
	}
	dir, moveErr := l.space.store.keepRemains(ctx, l.lease)
	if moveErr != nil {
		return outcome, errors.Join(err, moveErr)
	}
	kept := "what the engine had written is kept in " + dir
	if end.secrets.mayBeInGuest() {
		kept += ", unencrypted and perhaps with a secret; remove the remains once you have their files"
	}
	if outcome == nil {
		return errors.New(kept), err
	}
	return fmt.Errorf("%w; %s", outcome, kept), err
}

// describeFailure returns nil if failure is nil.
func (l *layerSet) describeFailure(failure error) error {
	if failure == nil {
		return nil
	}
	lastSaveStands := fmt.Errorf("%w, so the last save stands", errs.ErrNotSaved)
	if l.lastSaveErr != nil && l.lastSaveErr.Error() != failure.Error() {
		return errs.Wrap(lastSaveStands, fmt.Errorf("%w; then %w", l.lastSaveErr, failure))
	}
	return errs.Wrap(lastSaveStands, failure)
}

// settleNames notes a fallback in each name that lacks its last writes, and clears the writer marks.
// A name that cannot be told keeps its mark, which its next user takes for a loss.
func (l *layerSet) settleNames(ctx context.Context, end ending, keepsRemains bool) error {
	var settled []*heldName
	for _, name := range l.names() {
		if end.failure != nil && !l.lastSaves[name].isFinal {
			loss, err := l.space.noteFallback(ctx, name, l.explainFallback(end, keepsRemains))
			if err != nil {
				continue
			}
			if loss != "" {
				l.replaceLosses(nil, []string{loss})
			}
		}
		settled = append(settled, name)
	}
	if end.releaseNames != nil {
		end.releaseNames()
	}
	var failures []error
	for _, name := range settled {
		failures = append(failures, name.ClearWriter(l.lease.ID))
	}
	return errors.Join(failures...)
}

func (l *layerSet) explainFallback(end ending, keepsRemains bool) string {
	why := fmt.Sprintf("%.800s", errs.Text(end.failure))
	if !errors.Is(end.cause, errs.ErrClosed) {
		why = fmt.Sprintf("%.400s, and then %s", errs.Text(end.cause), why)
	}
	if keepsRemains {
		why += "; those files are kept as the unsaved remains " + l.lease.ID
	}
	return why
}

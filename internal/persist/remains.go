package persist

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// Remains describe one lease in unsaved/. They convert to the public type of that name.
type Remains struct {
	ID      string
	Name    string
	Volumes []string
	Since   time.Time
	Reason  string
	Dir     string
	Size    int64
}

// A remainsRecord makes a lease one of the remains.
type remainsRecord struct {
	Namespace string        `json:"namespace"`
	Since     time.Time     `json:"since"`
	Reason    string        `json:"reason"`
	Names     []unsavedName `json:"names"`
}

// An unsavedName is a name whose save lacks files that some remains have.
type unsavedName struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	// Replaces is the save that the remains are newer than. Without one they are not tried again.
	Replaces string `json:"replaces,omitzero"`
}

const remainsNote = state.Note[remainsRecord]("remains.json")

// find returns the index of a name in r.Names, or -1.
func (r remainsRecord) find(kind, name string) int {
	return slices.IndexFunc(r.Names, func(n unsavedName) bool { return n.Kind == kind && n.Name == name })
}

// describeRemains lists the names that either have no final save, or have one that left out files worth keeping.
func (l *layerSet) describeRemains(reason error) remainsRecord {
	record := remainsRecord{
		Namespace: l.space.Name, Since: time.Now(), Reason: fmt.Sprintf("%.2000s", errs.Text(reason)),
	}
	for _, name := range l.names() {
		entry := unsavedName{Kind: name.Kind, Name: name.Name}
		last := l.lastSaves[name]
		if !l.isSaved && !last.isFinal {
			head, _ := name.Head() // without one, there is nothing to resume
			entry.Replaces = head.Snapshot
		} else if !last.isRetrievable {
			continue
		}
		record.Names = append(record.Names, entry)
	}
	return record
}

// keepRemains ends a lease that has a remainsNote, and returns where its files then are.
func (s *Store) keepRemains(ctx context.Context, lease *state.Lease) (dir string, _ error) {
	dir, err := s.opts.State.MoveToUnsaved(ctx, lease)
	if err != nil {
		lease.Abandon() // the next recovery moves it
		return "", fmt.Errorf("keep the files of sandbox %s: %w", lease.ID, err)
	}
	if !s.MayApply(RemainsBytes) {
		return dir, nil
	}
	if err := s.TrimRemains(ctx); err != nil {
		s.opts.Logger.WarnContext(ctx, "cannot remove old remains", "error", err)
	}
	return dir, nil
}

// keptRemains are a record with the id of its lease.
type keptRemains struct {
	id string
	remainsRecord
}

func (s *Store) unsaved() *state.Dir { return s.opts.State.Unsaved() }

// allRemains lists those of every namespace, newest first.
func (s *Store) allRemains() (all []keptRemains) {
	for id, record := range remainsNote.Each(s.unsaved()) {
		all = append(all, keptRemains{id, record})
	}
	slices.SortFunc(all, func(a, b keptRemains) int {
		return cmp.Or(b.Since.Compare(a.Since), cmp.Compare(a.id, b.id))
	})
	return all
}

// remains lists those of this namespace, newest first.
func (n *Namespace) remains() []keptRemains {
	return slices.DeleteFunc(n.store.allRemains(), func(r keptRemains) bool { return r.Namespace != n.Name })
}

// newestRemainsDir returns the directory of the first of some remains that has files of a name, or "".
func (n *Namespace) newestRemainsDir(remains []keptRemains, kind, name string) string {
	for _, r := range remains {
		if r.find(kind, name) >= 0 {
			return n.store.unsaved().DirOf(r.id)
		}
	}
	return ""
}

// ListRemains describes the namespace's remains, oldest first.
func (n *Namespace) ListRemains(ctx context.Context) (all []Remains) {
	for _, kept := range slices.Backward(n.remains()) {
		dir := n.store.unsaved().DirOf(kept.id)
		r := Remains{ID: kept.id, Since: kept.Since, Reason: kept.Reason, Dir: dir, Size: diskUsage(ctx, dir)}
		for _, name := range kept.Names {
			if name.Kind == catalog.Volume {
				r.Volumes = append(r.Volumes, name.Name)
			} else {
				r.Name = name.Name
			}
		}
		all = append(all, r)
	}
	return all
}

// diskUsage does not count what it cannot read.
func diskUsage(ctx context.Context, dir string) (size int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			size += fileops.Allocated(info)
		}
		return ctx.Err()
	})
	return size
}

// lockRemains waits for the lease of some remains in this namespace.
func (n *Namespace) lockRemains(ctx context.Context, id string) (*state.Lease, remainsRecord, error) {
	notFound := fmt.Errorf("%w: remains %.40q", catalog.ErrNotFound, id)
	if !slices.ContainsFunc(n.remains(), func(r keptRemains) bool { return r.id == id }) {
		return nil, remainsRecord{}, notFound
	}
	lease, err := n.store.unsaved().Await(ctx, id)
	if err != nil {
		return nil, remainsRecord{}, err
	}
	record, found := remainsNote.Read(lease)
	if !found { // they were removed during the wait
		return nil, record, errors.Join(notFound, lease.Remove())
	}
	return lease, record, nil
}

// RemoveRemains deletes the remains with an id.
func (n *Namespace) RemoveRemains(ctx context.Context, id string) error {
	lease, _, err := n.lockRemains(ctx, id)
	if err != nil {
		return err
	}
	return n.store.removeRemains(ctx, lease)
}

func (s *Store) removeRemains(ctx context.Context, lease *state.Lease) error {
	// The note goes first, so that remains which are half deleted are never saved.
	if err := remainsNote.RemoveDurably(lease); err != nil {
		lease.Abandon()
		return err
	}
	if e := s.opts.Engines.For(lease, lease.Record.Provider); e != nil {
		_ = journalNote.Remove(lease)    // it would only have an engine on another machine keep its files there
		return e.RemoveLease(ctx, lease) // a process may have died while it read them
	}
	return lease.Remove()
}

// updateRemains ends the lease, and deletes the remains if no name needs them any more.
func (s *Store) updateRemains(ctx context.Context, lease *state.Lease, record remainsRecord) error {
	if len(record.Names) == 0 {
		return s.removeRemains(ctx, lease)
	}
	defer lease.Abandon()
	return remainsNote.WriteDurably(lease, record)
}

// dropFromRemains takes a name that has been removed out of all remains, and deletes those that then have none.
func (n *Namespace) dropFromRemains(ctx context.Context, kind, name string) error {
	var failures []error
	for _, kept := range n.remains() {
		if kept.find(kind, name) < 0 {
			continue
		}
		lease, record, err := n.lockRemains(ctx, kept.id)
		if errors.Is(err, catalog.ErrNotFound) {
			continue
		}
		if err != nil {
			failures = append(failures, err)
			continue
		}
		if i := record.find(kind, name); i >= 0 {
			record.Names = slices.Delete(record.Names, i, i+1)
		}
		failures = append(failures, n.store.updateRemains(ctx, lease, record))
	}
	return errors.Join(failures...)
}

// retryRemains saves a name from its newest remains, unless it has had another save since they
// were kept. If that fails, the name's losses stand, and the remains stay.
func (n *Namespace) retryRemains(ctx context.Context, name *heldName) {
	head, _ := name.Head() // without one, no remains match
	remains := n.remains()
	newest := slices.IndexFunc(remains, func(r keptRemains) bool {
		i := r.find(name.Kind, name.Name)
		return i >= 0 && head.Snapshot != "" && r.Names[i].Replaces == head.Snapshot
	})
	if newest < 0 {
		return
	}
	id := remains[newest].id
	if err := n.saveFromRemains(ctx, id, name); err != nil && ctx.Err() == nil {
		n.store.opts.Logger.WarnContext(ctx, "cannot save from remains", name.Kind, name.Name, "id", id, "error", err)
	}
}

func (n *Namespace) saveFromRemains(ctx context.Context, id string, name *heldName) error {
	lease, record, err := n.lockRemains(ctx, id)
	if err != nil {
		return err
	}
	defer lease.Abandon()
	j, found := readJournal(lease)
	e := n.store.opts.Engines.For(lease, j.providerOr(lease))
	i := record.find(name.Kind, name.Name)
	if !found || e == nil || i < 0 {
		return errors.New("the journal of the remains is damaged, or this manager lacks their provider")
	}
	l := n.layerSetFrom(e, lease, j)
	if err := l.salvageOneName(ctx, j, name); err != nil {
		return err
	}
	if l.reasonToKeepRemains != nil {
		record.Names[i].Replaces = ""
	} else {
		record.Names = slices.Delete(record.Names, i, i+1)
	}
	return n.store.updateRemains(ctx, lease, record)
}

// salvageOneName saves the layers of one name, whose lock the caller has, and leaves the lease as it is.
func (l *layerSet) salvageOneName(ctx context.Context, j journal, name *heldName) error {
	onlyThatName := func(_ context.Context, kind, wanted string) (*heldName, error) {
		if kind == name.Kind && wanted == name.Name {
			return name, nil
		}
		return nil, nil
	}
	if err := l.lockJournaledNames(ctx, onlyThatName); err != nil {
		return err
	}
	if len(l.names()) == 0 {
		return errors.New("the journal of the remains does not have that name")
	}
	if err := l.engine.ReclaimLease(ctx, l.lease); err != nil {
		return err
	}
	_, _, salvageErr := l.salvageWithFingerprints(ctx, j)
	reclaimErr := l.engine.ReclaimLease(ctx, l.lease)
	return errors.Join(salvageErr, reclaimErr)
}

// leastRemainsSize is what small remains count as, so that those cannot pile up.
const leastRemainsSize = 16 << 20

// TrimRemains deletes remains, in any namespace, until the rest fit [Retention.MaxRemains].
func (s *Store) TrimRemains(ctx context.Context) error {
	if _, err := os.Lstat(s.unsaved().DirOf("")); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	isExcess := s.excessRemains(ctx)
	var failures []error
	for lease, err := range s.unsaved().Abandoned() { // it passes over those that are being read
		switch {
		case err != nil:
			failures = append(failures, err)
		case isExcess[lease.ID] || !remainsNote.Exists(lease): // without a note, their removal was cut short
			s.opts.Logger.WarnContext(ctx, "removing unsaved remains", "id", lease.ID)
			failures = append(failures, s.removeRemains(ctx, lease))
		default:
			lease.Abandon()
		}
	}
	return errors.Join(failures...)
}

// excessRemains returns the ids of those without which the rest fit. Each is the oldest of the namespace
// that then holds most, so that one tenant's failures do not cost another's. It spares the newest of all.
func (s *Store) excessRemains(ctx context.Context) map[string]bool {
	all, limit := s.allRemains(), s.opts.Retention.maxRemains()
	var total int64
	sizes, held := map[string]int64{}, map[string]int64{}
	for _, kept := range all {
		sizes[kept.id] = max(diskUsage(ctx, s.unsaved().DirOf(kept.id)), leastRemainsSize)
		held[kept.Namespace] += sizes[kept.id]
		total += sizes[kept.id]
	}
	isExcess := map[string]bool{}
	for total > limit && len(all) > 1 {
		victim := 1
		for i := 2; i < len(all); i++ {
			if held[all[i].Namespace] >= held[all[victim].Namespace] {
				victim = i
			}
		}
		kept := all[victim]
		isWithinShare := held[kept.Namespace] <= limit/int64(len(held))
		if isWithinShare && held[kept.Namespace] < held[all[0].Namespace] {
			break // the newest is what does not fit
		}
		isExcess[kept.id] = true
		held[kept.Namespace] -= sizes[kept.id]
		total -= sizes[kept.id]
		all = slices.Delete(all, victim, victim+1)
	}
	return isExcess
}

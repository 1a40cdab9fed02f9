package sandbox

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

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// Remains are what an engine had written for a sandbox that could not be saved whole. The next use
// of its name, or of a volume, tries to save them again, unless that has had a newer save since.
// They go when all of those are saved or removed, or when newer remains exceed [Config.MaxUnsaved].
type Remains struct {
	// ID is the one that the sandbox had.
	ID string `json:"id"`
	// Name and Volumes are those whose saves lack some of these files.
	Name    string   `json:"name,omitzero"`
	Volumes []string `json:"volumes,omitempty"`
	// Since is when they were kept, and Reason is why.
	Since  time.Time `json:"since"`
	Reason string    `json:"reason"`
	// Dir holds them, in the engine's own format, and takes Size bytes.
	Dir  string `json:"dir"`
	Size int64  `json:"size"`
}

// A remainsRecord makes a lease one of the remains.
type remainsRecord struct {
	Namespace string        `json:"namespace"`
	Since     time.Time     `json:"since"`
	Reason    string        `json:"reason"`
	Names     []unsavedName `json:"names"`
}

// An unsavedName is a name or a volume whose save lacks files.
type unsavedName struct {
	Kind string `json:"kind"`
	Name string `json:"name"`
	// Replaces is the save that the remains are newer than. Without one they are not tried again.
	Replaces string `json:"replaces,omitzero"`
}

const remainsNote = state.Note[remainsRecord]("remains.json")

func (r remainsRecord) find(kind, name string) int {
	return slices.IndexFunc(r.Names, func(n unsavedName) bool { return n.Kind == kind && n.Name == name })
}

func (b *box) describeRemains(reason error) remainsRecord {
	record := remainsRecord{Namespace: b.manager().space.name, Since: time.Now(), Reason: fmt.Sprintf("%.2000v", reason)}
	for _, name := range b.names() {
		entry := unsavedName{Kind: name.Kind, Name: name.Name}
		switch last := b.lastSaves[name]; {
		case !b.isSaved && !last.isFinal:
			head, _ := name.Head() // without one, there is nothing to resume
			entry.Replaces = head.Snapshot
		case !last.isRetrievable:
			continue
		}
		record.Names = append(record.Names, entry)
	}
	return record
}

// keepRemains ends a lease that has a remainsNote, and returns where its files are.
func (s *shared) keepRemains(ctx context.Context, lease *state.Lease) (dir string, err error) {
	if dir, err = s.state.MoveToUnsaved(ctx, lease); err != nil {
		lease.Abandon() // the next recovery moves it
		return "", fmt.Errorf("keep the files of sandbox %s: %w", lease.ID, err)
	}
	if !s.mayApply(remainsBytes) {
		return dir, nil
	}
	if err := s.trimUnsaved(ctx); err != nil {
		s.cfg.Logger.WarnContext(ctx, "cannot remove old remains", "error", err)
	}
	return dir, nil
}

type keptRemains struct {
	id string
	remainsRecord
}

// allRemains lists those of every namespace, newest first.
func (s *shared) allRemains() (all []keptRemains) {
	for id, record := range remainsNote.Each(s.state.Unsaved()) {
		all = append(all, keptRemains{id, record})
	}
	slices.SortFunc(all, func(a, b keptRemains) int { return cmp.Or(b.Since.Compare(a.Since), cmp.Compare(a.id, b.id)) })
	return all
}

// remains lists those of this namespace, newest first.
func (m *Manager) remains() []keptRemains {
	return slices.DeleteFunc(m.allRemains(), func(r keptRemains) bool { return r.Namespace != m.space.name })
}

// unsavedOf returns the directory of the newest of some remains that has files of a name, or "".
func (m *Manager) unsavedOf(remains []keptRemains, kind, name string) string {
	for _, r := range remains {
		if r.find(kind, name) >= 0 {
			return m.state.Unsaved().DirOf(r.id)
		}
	}
	return ""
}

// Unsaved lists the remains in this namespace, oldest first.
func (m *Manager) Unsaved(ctx context.Context) (all []Remains, _ error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	for _, kept := range slices.Backward(m.remains()) {
		r := Remains{ID: kept.id, Since: kept.Since, Reason: kept.Reason, Dir: m.state.Unsaved().DirOf(kept.id)}
		r.Size = diskUsage(ctx, r.Dir)
		for _, name := range kept.Names {
			if name.Kind == catalog.Volume {
				r.Volumes = append(r.Volumes, name.Name)
			} else {
				r.Name = name.Name
			}
		}
		all = append(all, r)
	}
	return all, ctx.Err()
}

func diskUsage(ctx context.Context, dir string) (size int64) {
	_ = filepath.Walk(dir, func(_ string, info fs.FileInfo, err error) error { // what cannot be read is not counted
		if err == nil {
			size += fileops.Allocated(info)
		}
		return ctx.Err()
	})
	return size
}

// lockRemains waits for the lease of some remains in this namespace.
func (m *Manager) lockRemains(ctx context.Context, id string) (*state.Lease, remainsRecord, error) {
	notFound := fmt.Errorf("remains %.40q %w", id, ErrNotFound)
	if !slices.ContainsFunc(m.remains(), func(r keptRemains) bool { return r.id == id }) {
		return nil, remainsRecord{}, notFound
	}
	lease, err := m.state.Unsaved().Await(ctx, id)
	if err != nil {
		return nil, remainsRecord{}, err
	}
	record, found := remainsNote.Read(lease)
	if !found { // they were removed during the wait
		return nil, record, errors.Join(notFound, lease.Remove())
	}
	return lease, record, nil
}

// RemoveUnsaved deletes the remains with an id.
func (m *Manager) RemoveUnsaved(ctx context.Context, id string) error {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return err
	}
	defer leave()
	lease, _, err := m.lockRemains(ctx, id)
	if err != nil {
		return err
	}
	return m.removeRemains(ctx, lease)
}

func (s *shared) removeRemains(ctx context.Context, lease *state.Lease) error {
	// The note goes first, so that remains which are half deleted are never saved.
	if err := remainsNote.RemoveDurably(lease); err != nil {
		lease.Abandon()
		return err
	}
	if e := s.engine(lease.Record.Provider); e != nil {
		return release(ctx, e, lease) // a process may have died while it read them
	}
	return lease.Remove()
}

// updateRemains ends the lease, and deletes the remains if no name needs them any more.
func (s *shared) updateRemains(ctx context.Context, lease *state.Lease, record remainsRecord) error {
	if len(record.Names) == 0 {
		return s.removeRemains(ctx, lease)
	}
	defer lease.Abandon()
	return remainsNote.WriteDurably(lease, record)
}

// dropUnsavedOf follows the removal of a name or a volume.
func (m *Manager) dropUnsavedOf(ctx context.Context, kind, name string) error {
	var errs []error
	for _, kept := range m.remains() {
		if kept.find(kind, name) < 0 {
			continue
		}
		lease, record, err := m.lockRemains(ctx, kept.id)
		if err == nil {
			if i := record.find(kind, name); i >= 0 {
				record.Names = slices.Delete(record.Names, i, i+1)
			}
			err = m.updateRemains(ctx, lease, record)
		}
		if !errors.Is(err, ErrNotFound) {
			errs = append(errs, err)
		}
	}
	return errors.Join(errs...)
}

// retryRemains saves a name from its newest remains, unless it has had another save since they were kept.
// If that fails, the name's losses stand, and the remains stay.
func (m *Manager) retryRemains(ctx context.Context, name *nameLock) error {
	head, _ := name.Head() // without one, no remains match
	isNewer := func(r remainsRecord) bool {
		i := r.find(name.Kind, name.Name)
		return i >= 0 && head.Snapshot != "" && r.Names[i].Replaces == head.Snapshot
	}
	for _, kept := range m.remains() {
		if !isNewer(kept.remainsRecord) {
			continue
		}
		err := m.saveFromRemains(ctx, kept.id, name)
		if err != nil && ctx.Err() == nil {
			m.cfg.Logger.WarnContext(ctx, "cannot save from remains", name.Kind, name.Name, "id", kept.id, "error", err)
		}
		break
	}
	return ctx.Err()
}

func (m *Manager) saveFromRemains(ctx context.Context, id string, name *nameLock) error {
	lease, record, err := m.lockRemains(ctx, id)
	if err != nil {
		return err
	}
	defer lease.Abandon()
	j, found := readJournal(lease)
	e, i := m.engine(j.providerOr(lease.Record.Provider)), record.find(name.Kind, name.Name)
	if !found || e == nil || i < 0 {
		return errors.New("their journal is damaged, or this manager lacks their provider")
	}
	b := newBox(m, e, lease)
	defer b.hurry()
	err = b.revive(ctx, j.listingOr(lease), j, func(_ context.Context, kind, wanted string) (*nameLock, error) {
		if kind == name.Kind && wanted == name.Name {
			return name, nil
		}
		return nil, nil
	})
	if err != nil {
		return err
	}
	if len(b.names()) == 0 {
		return errors.New("their journal does not have that name")
	}
	if err := reclaim(ctx, e, lease); err != nil {
		return err
	}
	_, err = b.salvage(ctx)
	if err := errors.Join(err, reclaim(ctx, e, lease)); err != nil {
		return err
	}
	if b.reasonToKeepRemains != nil {
		record.Names[i].Replaces = ""
	} else {
		record.Names = slices.Delete(record.Names, i, i+1)
	}
	return m.updateRemains(ctx, lease, record)
}

// leastRemainsSize is what small remains count as, so that those cannot pile up.
const leastRemainsSize = 16 << 20

// excessRemains returns the ids of those without which the rest fit [Config.MaxUnsaved]. Each is the oldest of the
// namespace that then holds most, so that one tenant's failures do not cost another's. It spares the newest of all.
func (s *shared) excessRemains(ctx context.Context) map[string]bool {
	all := s.allRemains()
	var total int64
	sizes, held := map[string]int64{}, map[string]int64{}
	for _, kept := range all {
		sizes[kept.id] = max(diskUsage(ctx, s.state.Unsaved().DirOf(kept.id)), leastRemainsSize)
		held[kept.Namespace] += sizes[kept.id]
		total += sizes[kept.id]
	}
	isExcess := map[string]bool{}
	for total > s.cfg.MaxUnsaved && len(all) > 1 {
		victim := 1
		for i := 2; i < len(all); i++ {
			if held[all[i].Namespace] >= held[all[victim].Namespace] {
				victim = i
			}
		}
		kept := all[victim]
		if held[kept.Namespace] < held[all[0].Namespace] && held[kept.Namespace] <= s.cfg.MaxUnsaved/int64(len(held)) {
			break // the newest is what does not fit
		}
		isExcess[kept.id] = true
		held[kept.Namespace] -= sizes[kept.id]
		total -= sizes[kept.id]
		all = slices.Delete(all, victim, victim+1)
	}
	return isExcess
}

// trimUnsaved deletes the excessRemains.
func (s *shared) trimUnsaved(ctx context.Context) error {
	unsaved := s.state.Unsaved()
	if _, err := os.Lstat(unsaved.DirOf("")); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	isExcess := s.excessRemains(ctx)
	var errs []error
	for lease, err := range unsaved.Abandoned() { // it passes over those that are being read
		switch {
		case err != nil:
			errs = append(errs, err)
		case isExcess[lease.ID] || !remainsNote.Exists(lease): // without a note, their removal was cut short
			s.cfg.Logger.WarnContext(ctx, "removing unsaved remains", "id", lease.ID)
			errs = append(errs, s.removeRemains(ctx, lease))
		default:
			lease.Abandon()
		}
	}
	return errors.Join(errs...)
}

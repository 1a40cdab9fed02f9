package e2b

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/snapshot"
)

// A savedSnapshot is the record of a snapshot that a client has taken. It can be named in place of a template.
type savedSnapshot struct {
	ID snapshot.ID `json:"id"`
	// Name ends in a tag. It is made from ID if the client gave no name.
	Name     string            `json:"name"`
	Sandbox  string            `json:"sandbox"`
	Template string            `json:"template"`
	Built    builtImage        `json:"built,omitzero"`
	Env      map[string]string `json:"env,omitempty"`
	Limits   sandbox.Limits    `json:"limits"`
	Taken    time.Time         `json:"taken"`
}

// maxName and taggedName are for the names of snapshots and of built templates, with their tags.
const maxName = 128

var taggedName = regexp.MustCompile(`^[\w.-]+(:[\w.-]+)?$`)

// tagged adds the default tag to a name that has no tag.
func tagged(name string) string {
	if strings.Contains(name, ":") {
		return name
	}
	return name + ":" + defaultTag
}

// described returns the snapshot as a client sees it.
func (saved savedSnapshot) described() map[string]any {
	names := []string{}
	if saved.Name != tagged(string(saved.ID)) {
		names = append(names, saved.Name)
	}
	return map[string]any{"snapshotID": saved.Name, "names": names}
}

func (s *Server) snapshotsOf(t *tenant) recordStore[savedSnapshot] {
	return recordStoreOf[savedSnapshot](s, t, "snapshots")
}

// savedSnapshots returns the tenant's snapshots, newest first.
func (s *Server) savedSnapshots(t *tenant) ([]savedSnapshot, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	all, err := s.snapshotsOf(t).all()
	// If a crash came while a name was being given again, two records have the name, and the newer must win.
	slices.SortFunc(all, func(a, b savedSnapshot) int { return b.Taken.Compare(a.Taken) })
	return all, err
}

// findSnapshot returns the tenant's snapshot of that name.
func (s *Server) findSnapshot(t *tenant, name string) (savedSnapshot, error) {
	all, err := s.savedSnapshots(t)
	if err != nil {
		return savedSnapshot{}, err
	}
	for _, saved := range all {
		if saved.Name == tagged(name) {
			return saved, nil
		}
	}
	return savedSnapshot{}, statusError(http.StatusNotFound, "there is no template or snapshot %.80q", name)
}

// checkSnapshotName refuses a name that is malformed, or that a template has. An empty name is allowed.
func (s *Server) checkSnapshotName(t *tenant, name string) error {
	base, _, _ := strings.Cut(name, ":")
	_, err := s.findTemplate(t, base)
	isTaken := err == nil || s.templates[base] != nil
	if name != "" && (len(name) > maxName || !taggedName.MatchString(name) || isTaken) {
		return badRequest("a snapshot's name has up to 128 letters, digits, dots and hyphens, " +
			"may end in :TAG, and is not a template's")
	}
	return nil
}

// takeSnapshot serves POST /sandboxes/{id}/snapshots.
func (s *Server) takeSnapshot(r *http.Request, e *entry) (reply, error) {
	var req struct {
		Name   string
		Memory *bool
	}
	if err := decode(r.Body, &req); err != nil {
		return reply{}, err
	}
	if err := s.checkSnapshotName(e.tenant, req.Name); err != nil {
		return reply{}, err
	}
	all, err := s.savedSnapshots(e.tenant)
	if err != nil {
		return reply{}, err
	}
	// The count is checked now, so that a refusal costs no disk, and again when the snapshot is registered.
	if _, err := s.replacedBy(tagged(req.Name), all); err != nil {
		return reply{}, err
	}
	if err := s.checkDiskLimit(r.Context(), e.tenant); err != nil {
		return reply{}, err
	}
	defer e.tenant.stored.invalidate()
	had := e.record.Load()
	saved := savedSnapshot{Sandbox: had.ID, Template: had.Template, Built: had.Built, Env: had.Env, Limits: had.Limits}
	err = e.whileRunning(r.Context(), func(inst *instance) (err error) {
		saved.ID, err = inst.Snapshot(r.Context(), sandbox.SnapshotOptions{Memory: onByDefault(req.Memory)})
		return err
	})
	if err != nil {
		return reply{}, err
	}
	saved.Name = tagged(cmp.Or(req.Name, string(saved.ID)))
	saved.Taken = time.Now()
	if err := s.registerSnapshot(context.WithoutCancel(r.Context()), e.tenant, saved); err != nil {
		return reply{}, err
	}
	return reply{status: http.StatusCreated, body: saved.described()}, nil
}

// replacedBy returns the snapshots among all that a new snapshot of that name would replace. It fails if the
// tenant would then have too many.
func (s *Server) replacedBy(name string, all []savedSnapshot) ([]savedSnapshot, error) {
	replaced := slices.DeleteFunc(slices.Clone(all), func(other savedSnapshot) bool { return other.Name != name })
	if most := s.opts.Limits.Snapshots; len(all)-len(replaced) >= most {
		return nil, statusError(http.StatusTooManyRequests, "a key may have %d snapshots; delete one first", most)
	}
	return replaced, nil
}

// registerSnapshot records and pins a new snapshot, and then deletes any other snapshot of the same name.
// If the new snapshot cannot be recorded and pinned, that snapshot is deleted instead.
func (s *Server) registerSnapshot(ctx context.Context, t *tenant, saved savedSnapshot) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	store, err := t.manager.Snapshots()
	if err != nil {
		return err
	}
	replaced, err := s.addSnapshotLocked(ctx, t, store, saved)
	if err != nil {
		dropErr := s.dropSnapshotLocked(ctx, t, saved.ID)
		return errors.Join(err, dropErr)
	}
	var errs []error
	for _, old := range replaced {
		errs = append(errs, s.dropSnapshotLocked(ctx, t, old.ID))
	}
	return errors.Join(errs...)
}

// addSnapshotLocked records and pins a new snapshot, and returns the snapshots that it replaces. It needs t.mu.
func (s *Server) addSnapshotLocked(
	ctx context.Context, t *tenant, store *snapshot.Store, saved savedSnapshot,
) ([]savedSnapshot, error) {
	all, err := s.snapshotsOf(t).all()
	if err != nil {
		return nil, err
	}
	replaced, err := s.replacedBy(saved.Name, all)
	if err != nil {
		return nil, err
	}
	if err := s.snapshotsOf(t).put(string(saved.ID), saved); err != nil {
		return nil, err
	}
	if err := store.Pin(ctx, saved.ID); err != nil {
		return nil, err
	}
	return replaced, nil
}

// pinSnapshots pins each snapshot that a crash left recorded but not pinned, so that it does not expire.
func (s *Server) pinSnapshots(ctx context.Context) error {
	for _, t := range s.tenants {
		store, err := t.manager.Snapshots()
		if err != nil {
			return err
		}
		all, err := s.savedSnapshots(t)
		for _, saved := range all {
			if info, getErr := store.Get(ctx, saved.ID); getErr == nil && !info.Pinned {
				pinErr := store.Pin(ctx, saved.ID)
				err = errors.Join(err, pinErr)
			}
		}
		if err != nil { // one tenant's trouble must not keep the server from starting
			s.opts.Logger.Warn("listed snapshots may not be pinned", "tenant", t.name, "error", err)
		}
	}
	return ctx.Err()
}

// dropSnapshotLocked deletes a snapshot and its record. It needs t.mu.
func (s *Server) dropSnapshotLocked(ctx context.Context, t *tenant, id snapshot.ID) error {
	if err := t.removeSnapshot(ctx, id); err != nil {
		return err
	}
	return s.snapshotsOf(t).remove(string(id))
}

// removeSnapshot deletes a snapshot, which may be pinned, or gone already.
func (t *tenant) removeSnapshot(ctx context.Context, id snapshot.ID) error {
	store, err := t.manager.Snapshots()
	if err != nil {
		return err
	}
	if err := store.Unpin(ctx, id); err != nil && !errors.Is(err, snapshot.ErrNotFound) {
		return err
	}
	// Even if the store lacks the snapshot, a shared bucket may still have it.
	if err := t.manager.RemoveSnapshot(ctx, id); err != nil && !errors.Is(err, snapshot.ErrNotFound) {
		return err
	}
	t.hasGarbage.Store(true)
	return nil
}

// listSnapshots serves GET /snapshots.
func (s *Server) listSnapshots(r *http.Request, t *tenant) (reply, error) {
	all, err := s.savedSnapshots(t)
	if err != nil {
		return reply{}, err
	}
	query := r.URL.Query()
	source := query.Get("sandboxID")
	name := query.Get("name")
	found := map[string]map[string]any{}
	for _, saved := range all {
		hasSource := source == "" || source == saved.Sandbox
		hasName := name == "" || name == saved.Name || strings.HasPrefix(saved.Name, name+":")
		if hasSource && hasName {
			found[positionOf(saved.Taken, string(saved.ID))] = saved.described()
		}
	}
	return page(query, found)
}

// deleteSnapshot deletes the snapshot of that name.
func (s *Server) deleteSnapshot(ctx context.Context, t *tenant, name string) error {
	saved, err := s.findSnapshot(t, name)
	if err != nil {
		return err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return s.dropSnapshotLocked(ctx, t, saved.ID)
}

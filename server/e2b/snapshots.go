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

// A savedSnapshot is one that a client has taken. It can be named in place of a template.
type savedSnapshot struct {
	ID snapshot.ID `json:"id"`
	// Name has a tag, and is the id's if the client gave none.
	Name     string            `json:"name"`
	Sandbox  string            `json:"sandbox"`
	Template string            `json:"template"`
	Env      map[string]string `json:"env,omitempty"`
	Limits   sandbox.Limits    `json:"limits"`
	Taken    time.Time         `json:"taken"`
}

var snapshotName = regexp.MustCompile(`^[\w.-]+(:[\w.-]+)?$`)

func tagged(name string) string {
	if strings.Contains(name, ":") {
		return name
	}
	return name + ":default"
}

func (saved savedSnapshot) described() map[string]any {
	names := []string{}
	if saved.Name != tagged(string(saved.ID)) {
		names = append(names, saved.Name)
	}
	return map[string]any{"snapshotID": saved.Name, "names": names}
}

func (s *Server) snapshotsOf(t *tenant) shelf[savedSnapshot] {
	return shelfOf[savedSnapshot](s, t, "snapshots")
}

func (s *Server) savedSnapshots(t *tenant) ([]savedSnapshot, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	all, err := s.snapshotsOf(t).all()
	// If a crash came while a name was being given again, the newer has it.
	slices.SortFunc(all, func(a, b savedSnapshot) int { return b.Taken.Compare(a.Taken) })
	return all, err
}

func (s *Server) findSnapshot(t *tenant, name string) (savedSnapshot, error) {
	all, err := s.savedSnapshots(t)
	if i := slices.IndexFunc(all, func(saved savedSnapshot) bool { return saved.Name == tagged(name) }); i >= 0 {
		return all[i], nil
	}
	return savedSnapshot{}, cmp.Or[error](err, refusal(http.StatusNotFound, "there is no template or snapshot %.80q", name))
}

func (s *Server) takeSnapshot(r *http.Request, e *entry) (reply, error) {
	var asked struct {
		Name   string
		Memory *bool
	}
	if err := decode(r.Body, &asked); err != nil {
		return reply{}, err
	}
	if base, _, _ := strings.Cut(asked.Name, ":"); asked.Name != "" && (len(asked.Name) > 128 || !snapshotName.MatchString(asked.Name) || s.templates[base] != nil) {
		return reply{}, badRequest("a snapshot's name has up to 128 letters, digits, dots and hyphens, may end in :TAG, and is not a template's")
	}
	all, err := s.savedSnapshots(e.tenant)
	if err == nil { // now, so that a refusal costs no disk, and again afterwards
		_, err = s.replacedBy(tagged(asked.Name), all)
	}
	if err != nil {
		return reply{}, err
	}
	if err := s.checkRoom(r.Context(), e.tenant); err != nil {
		return reply{}, err
	}
	defer e.tenant.stored.forget()
	had := e.record.Load()
	saved := savedSnapshot{Sandbox: had.ID, Template: had.Template, Env: had.Env, Limits: had.Limits}
	err = e.whileRunning(r.Context(), func(g *guest) (err error) {
		saved.ID, err = g.Snapshot(r.Context(), sandbox.SnapshotOptions{Memory: isOn(asked.Memory)})
		return err
	})
	if err != nil {
		return reply{}, err
	}
	saved.Name, saved.Taken = tagged(cmp.Or(asked.Name, string(saved.ID))), time.Now()
	return reply{status: http.StatusCreated, body: saved.described()}, s.keepSnapshot(context.WithoutCancel(r.Context()), e.tenant, saved)
}

// replacedBy returns those that a new snapshot would take the place of, if there is room for it.
func (s *Server) replacedBy(name string, all []savedSnapshot) ([]savedSnapshot, error) {
	replaced := slices.DeleteFunc(slices.Clone(all), func(other savedSnapshot) bool { return other.Name != name })
	if most := s.opts.Limits.Snapshots; len(all)-len(replaced) >= most {
		return nil, refusal(http.StatusTooManyRequests, "a key may have %d snapshots; delete one first", most)
	}
	return replaced, nil
}

// keepSnapshot takes the place of any of the same name.
func (s *Server) keepSnapshot(ctx context.Context, t *tenant, saved savedSnapshot) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	store, err := t.manager.Snapshots()
	if err != nil {
		return err
	}
	all, err := s.snapshotsOf(t).all()
	var replaced []savedSnapshot
	if err == nil {
		replaced, err = s.replacedBy(saved.Name, all)
	}
	if err == nil {
		err = s.snapshotsOf(t).put(string(saved.ID), saved)
	}
	if err == nil {
		err = store.Pin(ctx, saved.ID)
	}
	if err != nil {
		replaced = []savedSnapshot{saved}
	}
	for _, old := range replaced {
		err = errors.Join(err, s.dropSnapshot(ctx, t, old.ID))
	}
	return err
}

// pinSnapshots spares from retention any that a crash left listed, but not pinned.
func (s *Server) pinSnapshots(ctx context.Context, _ *sandbox.Manager) error {
	for _, t := range s.tenants {
		store, err := t.manager.Snapshots()
		if err != nil {
			return err
		}
		all, err := s.savedSnapshots(t)
		for _, saved := range all {
			if info, absent := store.Get(ctx, saved.ID); absent == nil && !info.Pinned {
				err = errors.Join(err, store.Pin(ctx, saved.ID))
			}
		}
		if err != nil { // which need not keep the other tenants out
			s.opts.Logger.Warn("listed snapshots may not be pinned", "tenant", t.name, "error", err)
		}
	}
	return ctx.Err()
}

// dropSnapshot needs the tenant's lock.
func (s *Server) dropSnapshot(ctx context.Context, t *tenant, id snapshot.ID) error {
	store, err := t.manager.Snapshots()
	if err == nil {
		err = store.Unpin(ctx, id)
	}
	if err == nil || errors.Is(err, snapshot.ErrNotFound) { // a shared bucket may still have it
		err = t.manager.RemoveSnapshot(ctx, id)
	}
	if err != nil && !errors.Is(err, snapshot.ErrNotFound) {
		return err
	}
	t.hasGarbage.Store(true)
	return s.snapshotsOf(t).remove(string(id))
}

func (s *Server) listSnapshots(r *http.Request, t *tenant) (reply, error) {
	all, err := s.savedSnapshots(t)
	if err != nil {
		return reply{}, err
	}
	query := r.URL.Query()
	found, source, name := map[string]map[string]any{}, query.Get("sandboxID"), query.Get("name")
	for _, saved := range all {
		if (source == "" || source == saved.Sandbox) && (name == "" || name == saved.Name || strings.HasPrefix(saved.Name, name+":")) {
			found[positionOf(saved.Taken, string(saved.ID))] = saved.described()
		}
	}
	return page(query, found)
}

func (s *Server) deleteSnapshot(r *http.Request, t *tenant) (reply, error) {
	if name := r.PathValue("name"); s.templates[name] != nil || name == "tags" {
		return reply{}, unsupported("changing templates; they are in the server's configuration")
	}
	saved, err := s.findSnapshot(t, r.PathValue("name"))
	if err != nil {
		return reply{}, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return noContent, s.dropSnapshot(r.Context(), t, saved.ID)
}

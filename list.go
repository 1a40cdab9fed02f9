package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// A State is where a sandbox is in its life. More may be added.
type State string

// The states.
const (
	// Pooled is one that nobody has claimed yet.
	Pooled  State = "pooled"
	Running State = "running"
	// Held is one that timed out and could not be saved. See [Config.UnsavedGrace].
	Held State = "held"
	// Paused is a name that [Manager.Resume] takes.
	Paused State = "paused"
	// Abandoned is one whose owner has died, until a manager with its provider finds it.
	Abandoned State = "abandoned"
)

// A Listing describes a sandbox that need not be this process's, or be running.
type Listing struct {
	// ID is empty if it is paused.
	ID          string            `json:"id,omitzero"`
	Name        string            `json:"name,omitzero"`
	Namespace   string            `json:"namespace"`
	Log         string            `json:"log,omitzero"`
	State       State             `json:"state"`
	Provider    string            `json:"provider,omitzero"`
	Image       string            `json:"image"`
	Persistence Persistence       `json:"persistence"`
	Labels      map[string]string `json:"labels,omitempty"`
	Volumes     []string          `json:"volumes,omitempty"`
	// PID is its owner's.
	PID int `json:"pid,omitzero"`
	// Since is when it started or, if it is paused, when it was saved.
	Since time.Time `json:"since"`
	// Unsaved is the directory of its newest [Remains], if it has any.
	Unsaved string `json:"unsaved,omitzero"`
	// Losses is as in [Info]. For one that is paused, it is what its next user will be told.
	Losses []string `json:"losses,omitempty"`
}

const listingNote = state.Note[Listing]("listing.json")

func (l Listing) has(labels map[string]string) bool {
	for key, wanted := range labels {
		if value, ok := l.Labels[key]; !ok || value != wanted {
			return false
		}
	}
	return true
}

func volumesOf(mounts []Mount) (names []string) {
	for _, m := range mounts {
		if m.Volume != "" {
			names = append(names, m.Volume)
		}
	}
	return names
}

func (b *box) listing() Listing {
	info := b.Info()
	l := Listing{
		ID: info.ID, Name: info.Name, Log: info.Log, Namespace: b.manager().space.name, State: Running, Provider: info.Provider, Image: info.Image,
		Persistence: info.Persistence, Labels: info.Labels, Volumes: volumesOf(info.Mounts), PID: os.Getpid(), Since: info.Created,
		Losses: info.Losses,
	}
	if b.isPooled.Load() {
		l.State = Pooled
	} else if info.Held {
		l.State = Held
	}
	return l
}

// publish lets other processes list the sandbox, and find its names after a crash.
func (b *box) publish() {
	if err := listingNote.Write(b.lease, b.listing()); err != nil && b.lifetime.Err() == nil {
		b.shared.cfg.Logger.Warn("cannot list a sandbox", "id", b.info.ID, "error", err)
	}
}

// Find returns this manager's running sandboxes, in this namespace, that have all the labels.
func (m *Manager) Find(labels map[string]string) (found []Sandbox) {
	boxes := m.boxes()
	slices.SortFunc(boxes, func(a, b *box) int { return a.info.Created.Compare(b.info.Created) })
	for _, b := range boxes {
		if !b.isReady.Load() { // first, since until then its namespace may change
			continue
		}
		if l := b.listing(); l.Namespace == m.space.name && l.has(labels) && b.Err() == nil {
			found = append(found, b)
		}
	}
	return found
}

// List describes the sandboxes in this namespace that have all the labels, oldest
// first: those of every process that shares the state directory, and the paused ones.
func (m *Manager) List(ctx context.Context, labels map[string]string) ([]Listing, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	return m.list(ctx, labels)
}

func (m *Manager) list(ctx context.Context, labels map[string]string) (all []Listing, _ error) {
	open := map[string]bool{}
	for l, isOwned := range listingNote.All(m.state) {
		if !isOwned {
			l.State, l.PID = Abandoned, 0
		}
		if l.Namespace == m.space.name {
			all, open[l.Name] = append(all, l), true
		}
	}
	err := eachHead(ctx, m.space.catalog, catalog.Sandbox, func(head catalog.Head, saved time.Time) {
		var had settings
		_ = json.Unmarshal(head.Settings, &had) // a damaged one is listed, so that it can be removed
		if !open[head.Name] {
			all = append(all, Listing{
				Name: head.Name, Log: had.Log, Namespace: m.space.name, State: Paused, Provider: had.Provider, Image: had.Image,
				Persistence: had.Persistence, Labels: maps.Clone(had.Labels), Volumes: volumesOf(had.Mounts), Since: saved,
				Losses: slices.Concat(head.Losses, m.lossesOfVolumes(volumesOf(had.Mounts))),
			})
		}
	})
	all = slices.DeleteFunc(all, func(l Listing) bool { return !l.has(labels) })
	remains := m.remains()
	for i, l := range all {
		all[i].Unsaved = m.unsavedOf(remains, catalog.Sandbox, l.Name)
	}
	slices.SortFunc(all, func(a, b Listing) int { return cmp.Or(a.Since.Compare(b.Since), cmp.Compare(a.Name, b.Name)) })
	return all, err
}

func (m *Manager) lossesOfVolumes(names []string) (losses []string) {
	for _, name := range names {
		losses = append(losses, m.space.catalog.Losses(catalog.Volume, name)...)
	}
	return losses
}

// VolumeInfo describes a volume.
type VolumeInfo struct {
	Name string `json:"name"`
	// Saved is when it last changed.
	Saved time.Time `json:"saved"`
	// Unsaved is as in a [Listing].
	Unsaved string `json:"unsaved,omitzero"`
	// Losses has the sentences of [Info.Losses] that its next user will get, one to a line.
	Losses string `json:"losses,omitzero"`
}

// Volumes lists those of this namespace.
func (m *Manager) Volumes(ctx context.Context) (all []VolumeInfo, _ error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	remains := m.remains()
	err = eachHead(ctx, m.space.catalog, catalog.Volume, func(head catalog.Head, saved time.Time) {
		unsaved := m.unsavedOf(remains, catalog.Volume, head.Name)
		all = append(all, VolumeInfo{Name: head.Name, Saved: saved, Unsaved: unsaved, Losses: strings.Join(head.Losses, "\n")})
	})
	return all, err
}

func eachHead(ctx context.Context, c *catalog.Catalog, kind string, visit func(catalog.Head, time.Time)) error {
	return c.Do(ctx, func(t *catalog.Tx) error {
		heads, err := t.Heads()
		for _, head := range heads {
			if head.Kind == kind {
				last, _ := t.Load(head.Snapshot) // as above, or it has just been replaced
				visit(head, last.Created)
			}
		}
		return err
	})
}

package sandbox

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/sandbox/sandbox/internal/description"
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
	// Detached is one that runs on with no owner. See [Spec.Outlive].
	Detached State = "detached"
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

// listingOf returns the public form of a listing, which the caller may change.
func listingOf(l description.Listing) Listing {
	return Listing{
		ID: l.ID, Name: l.Name, Namespace: l.Namespace, Log: l.Log, State: State(l.State),
		Provider: l.Provider, Image: l.Image, Persistence: l.Persistence, PID: l.PID, Since: l.Since,
		Labels: maps.Clone(l.Labels), Volumes: slices.Clone(l.Volumes),
		Unsaved: l.Unsaved, Losses: slices.Clone(l.Losses),
	}
}

// Find returns this manager's running sandboxes, in this namespace, that have all the labels.
func (m *Manager) Find(labels map[string]string) (found []Sandbox) {
	running := m.running()
	slices.SortFunc(running, func(a, b *sandbox) int {
		return a.description.Get().Created.Compare(b.description.Get().Created)
	})
	for _, s := range running {
		if !s.life.LastLiveState().HasCaller() { // first, since until then its namespace may change
			continue
		}
		if l := s.listing(); l.Namespace == m.space.Name && l.HasLabels(labels) && s.Err() == nil {
			found = append(found, s)
		}
	}
	return found
}

// List describes the sandboxes in this namespace that have all the labels, oldest
// first: those of every process that shares the state directory, and the paused ones.
func (m *Manager) List(ctx context.Context, labels map[string]string) (all []Listing, _ error) {
	err := m.whileOpen(ctx, func(ctx context.Context) error {
		listings, err := m.space.List(ctx, labels)
		for _, l := range listings {
			all = append(all, listingOf(l))
		}
		return err
	})
	return all, err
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
	err := m.whileOpen(ctx, func(ctx context.Context) error {
		volumes, err := m.space.Volumes(ctx)
		for _, v := range volumes {
			all = append(all, VolumeInfo(v))
		}
		return err
	})
	return all, err
}

package description

import (
	"os"
	"time"

	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/provider"
)

// The values of [Listing.State].
const (
	Pooled    = "pooled"
	Running   = "running"
	Held      = "held"
	Paused    = "paused"
	Abandoned = "abandoned"
	Detached  = "detached"
)

// KeptLabel marks a name under which an ephemeral sandbox's files were kept.
const KeptLabel = "sandbox.kept"

// A Listing is the part of a description that other processes see. It is stored in the
// sandbox's lease, and has the fields of the public type of that name.
type Listing struct {
	ID          string               `json:"id,omitzero"`
	Name        string               `json:"name,omitzero"`
	Namespace   string               `json:"namespace"`
	Log         string               `json:"log,omitzero"`
	State       string               `json:"state"`
	Provider    string               `json:"provider,omitzero"`
	Image       string               `json:"image"`
	Persistence provider.Persistence `json:"persistence"`
	Labels      map[string]string    `json:"labels,omitempty"`
	Volumes     []string             `json:"volumes,omitempty"`
	PID         int                  `json:"pid,omitzero"`
	Since       time.Time            `json:"since"`
	Unsaved     string               `json:"unsaved,omitzero"`
	Losses      []string             `json:"losses,omitempty"`
}

// Listing describes a sandbox of this process that is in a live state.
func (d Sandbox) Listing(state lifecycle.State) Listing {
	l := d.Settings.Listing(d.Namespace, d.Name)
	l.ID = d.ID
	l.Provider = d.Actual.Provider
	l.PID = os.Getpid()
	l.Since = d.Created
	l.Losses = d.Losses
	switch state {
	case lifecycle.Pooled:
		l.State = Pooled
	case lifecycle.Held:
		l.State = Held
	default:
		l.State = Running
	}
	return l
}

// Listing describes a paused sandbox that has these settings.
func (s Settings) Listing(namespace, name string) Listing {
	return Listing{
		Name: name, Namespace: namespace, Log: s.Log, State: Paused, Provider: s.Provider, Image: s.Image,
		Persistence: s.Persistence, Labels: s.Labels, Volumes: VolumesOf(s.Mounts),
	}
}

// HasLabels reports whether the sandbox has all the labels, with those values.
func (l Listing) HasLabels(labels map[string]string) bool {
	for key, wanted := range labels {
		if value, ok := l.Labels[key]; !ok || value != wanted {
			return false
		}
	}
	return true
}

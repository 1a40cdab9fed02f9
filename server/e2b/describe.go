package e2b

import (
	"cmp"
	"math"
	"time"
)

// envdVersion is the version of envd, E2B's own agent, whose features this server has. The SDKs check it.
const envdVersion = "0.6.4"

// A summary is the part that all descriptions of a sandbox have.
type summary struct {
	SandboxID   string `json:"sandboxID"`
	TemplateID  string `json:"templateID"`
	ClientID    string `json:"clientID"`
	EnvdVersion string `json:"envdVersion"`
	Alias       string `json:"alias"`
	Domain      string `json:"domain"`
	CPUCount    int    `json:"cpuCount"`
	MemoryMB    int64  `json:"memoryMB"`
}

func (e *entry) summary() summary {
	r := e.record.Load()
	return summary{
		SandboxID: r.ID, TemplateID: r.Origin, Alias: cmp.Or(r.Built.Alias, r.Template),
		ClientID: "local", EnvdVersion: envdVersion, Domain: e.server.opts.Domain,
		CPUCount: int(math.Ceil(r.Limits.CPUs)), MemoryMB: r.Limits.Memory / mebibyte,
	}
}

// A connection is what a client needs in order to use a sandbox.
type connection struct {
	summary
	AccessToken  string `json:"envdAccessToken"`
	TrafficToken string `json:"trafficAccessToken"`
}

func (e *entry) connection() connection {
	r := e.record.Load()
	return connection{e.summary(), r.AccessToken, r.TrafficToken}
}

// A detail is the full description of a sandbox.
type detail struct {
	summary
	State        string            `json:"state"`
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	DiskSizeMB   int64             `json:"diskSizeMB"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	VolumeMounts []volumeMount     `json:"volumeMounts,omitempty"`

	AllowInternetAccess *bool         `json:"allowInternetAccess,omitzero"`
	Network             network       `json:"network"`
	Lifecycle           timeoutPolicy `json:"lifecycle"`
	// PausedRetentionSeconds and ExpiresAt are always null, since a paused sandbox is kept until it is killed.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`
}

// A timeoutPolicy tells a client what happens at a sandbox's timeout, and at the next request after it.
type timeoutPolicy struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

// stateRunning and statePaused are the words of E2B's API for a sandbox's state.
const stateRunning, statePaused = "running", "paused"

func (e *entry) detail() detail {
	r := e.record.Load()
	granted := e.server.granted(r)
	d := detail{
		summary: e.summary(), State: statePaused, StartedAt: r.StartedAt.UTC(), EndAt: r.EndAt.UTC(),
		DiskSizeMB: r.Limits.Disk / mebibyte, Metadata: r.shownMetadata(), VolumeMounts: r.Volumes,
		AllowInternetAccess: granted.AllowInternetAccess, Network: granted,
		Lifecycle: timeoutPolicy{AutoResume: r.AutoResume, OnTimeout: "kill"},
	}
	if e.liveInstance() != nil {
		d.State = stateRunning
	}
	if r.AutoPause {
		d.Lifecycle.OnTimeout = "pause"
	}
	return d
}

package e2b

import (
	"cmp"
	"context"
	"math"
	"net/http"
	"time"
)

// envdVersion is that of E2B's own agent whose features these are. The SDKs go by it.
const envdVersion = "0.6.4"

// summary is in every description of a sandbox.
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
	return summary{r.ID, r.Origin, "local", envdVersion, r.Template, e.server.opts.Domain, int(math.Ceil(r.Limits.CPUs)), r.Limits.Memory / mebibyte}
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

type detail struct {
	summary
	State        string            `json:"state"`
	StartedAt    time.Time         `json:"startedAt"`
	EndAt        time.Time         `json:"endAt"`
	DiskSizeMB   int64             `json:"diskSizeMB"`
	Metadata     map[string]string `json:"metadata,omitempty"`
	VolumeMounts []volumeMount     `json:"volumeMounts,omitempty"`

	AllowInternetAccess *bool     `json:"allowInternetAccess,omitzero"`
	Network             network   `json:"network"`
	Lifecycle           lifecycle `json:"lifecycle"`
	// A paused sandbox is kept until it is killed, which a client reads from nulls.
	PausedRetentionSeconds *int       `json:"pausedRetentionSeconds"`
	ExpiresAt              *time.Time `json:"expiresAt"`
}

type lifecycle struct {
	AutoResume bool   `json:"autoResume"`
	OnTimeout  string `json:"onTimeout"`
}

const running, paused = "running", "paused"

func (e *entry) detail() detail {
	r := e.record.Load()
	d := detail{
		summary: e.summary(), State: paused, StartedAt: r.StartedAt.UTC(), EndAt: r.EndAt.UTC(), DiskSizeMB: r.Limits.Disk / mebibyte,
		Metadata: r.shownMetadata(), VolumeMounts: r.Volumes, AllowInternetAccess: r.Network.AllowInternetAccess, Network: r.Network,
		Lifecycle: lifecycle{r.AutoResume, "kill"},
	}
	if e.guest.Load() != nil {
		d.State = running
	}
	if r.AutoPause {
		d.Lifecycle.OnTimeout = "pause"
	}
	return d
}

func (*Server) describe(r *http.Request, e *entry) (reply, error) {
	// In turn, or a sandbox that has stopped answering could still be said to run.
	err := e.inTurn(r.Context(), func() error { return nil })
	return reply{status: http.StatusOK, body: e.detail()}, err
}

func (*Server) kill(r *http.Request, e *entry) (reply, error) {
	return noContent, e.inTurn(r.Context(), func() error { return e.kill(context.WithoutCancel(r.Context())) })
}

func (s *Server) connect(r *http.Request, e *entry) (reply, error) {
	var asked struct {
		Timeout            *float64
		Memory             *bool
		AutoPause          *bool
		CPUCount, MemoryMB unused
	}
	err := decode(r.Body, &asked)
	timeout, timeoutErr := s.timeoutOf(asked.Timeout)
	if err := cmp.Or(err, timeoutErr, refuseUsed(map[string]unused{"a new cpuCount": asked.CPUCount, "a new memoryMB": asked.MemoryMB})); err != nil {
		return reply{}, err
	}
	if asked.AutoPause != nil && *asked.AutoPause != e.record.Load().AutoPause {
		return reply{}, unsupported("changing autoPause")
	}
	status := http.StatusOK
	err = e.inTurn(r.Context(), func() error {
		switch {
		case e.guest.Load() == nil:
			status = http.StatusCreated
			return e.resume(r.Context(), timeout, isOn(asked.Memory))
		case time.Now().Add(timeout).After(e.record.Load().EndAt):
			return e.setTimeout(timeout)
		}
		return nil
	})
	return reply{status: status, body: e.connection()}, err
}

func (*Server) pause(r *http.Request, e *entry) (reply, error) {
	var asked struct {
		Memory *bool
		// A guest that does not answer cannot be paused in any case.
		RequireHealthyGuest bool
	}
	if err := decode(r.Body, &asked); err != nil {
		return reply{}, err
	}
	return noContent, e.whileRunning(r.Context(), func(g *guest) error { return e.pause(r.Context(), g, isOn(asked.Memory)) })
}

func (s *Server) setTimeout(r *http.Request, e *entry) (reply, error) {
	var asked struct{ Timeout *float64 }
	err := decode(r.Body, &asked)
	timeout, timeoutErr := s.timeoutOf(asked.Timeout)
	if err := cmp.Or(err, timeoutErr); err != nil {
		return reply{}, err
	}
	if asked.Timeout == nil {
		return reply{}, badRequest("no timeout")
	}
	return noContent, e.whileRunning(r.Context(), func(*guest) error { return e.setTimeout(timeout) })
}

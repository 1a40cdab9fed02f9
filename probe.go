package sandbox

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

// A failed probe is repeated after this long, since its cause may pass.
const probeRetry = time.Minute

// An engine is a provider with the result of its probe.
type engine struct {
	provider.Provider

	turn     chan struct{} // a lock that a context can give up on
	probed   time.Time
	caps     Capabilities
	obstacle *Obstacle
}

// ProviderStatus is what one provider can do on this host.
type ProviderStatus struct {
	Provider     string       `json:"provider"`
	Isolation    Isolation    `json:"isolation"`
	Capabilities Capabilities `json:"capabilities,omitzero"`
	// Obstacle is set if the provider can do nothing.
	Obstacle *Obstacle `json:"obstacle,omitzero"`
}

// Providers probes every provider, and reports on them in the configured order.
func (m *Manager) Providers(ctx context.Context) ([]ProviderStatus, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	var list []ProviderStatus
	for _, e := range m.engines {
		caps, obstacle := m.probe(ctx, e)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		list = append(list, ProviderStatus{e.Name(), e.Isolation(), caps, obstacle})
	}
	return list, nil
}

// probe returns copies of what is cached, so that a caller cannot change it.
func (s *shared) probe(ctx context.Context, e *engine) (Capabilities, *Obstacle) {
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return Capabilities{}, asObstacle(ctx.Err())
	}
	if e.probed.IsZero() || e.obstacle != nil && time.Since(e.probed) > probeRetry {
		caps, err := s.runProbe(ctx, e)
		if ctx.Err() != nil {
			return Capabilities{}, asObstacle(ctx.Err())
		}
		e.probed, e.caps, e.obstacle = time.Now(), caps, asObstacle(err)
	}
	if e.obstacle != nil {
		return Capabilities{}, new(*e.obstacle)
	}
	return cloneCapabilities(e.caps), nil
}

func (s *shared) runProbe(ctx context.Context, e *engine) (Capabilities, error) {
	lease, err := s.state.Acquire(state.Record{Provider: e.Name()})
	if err != nil {
		return Capabilities{}, err
	}
	caps, err := e.Probe(ctx, lease.Dirs)
	return caps, errors.Join(err, release(ctx, e, lease))
}

func asObstacle(err error) *Obstacle {
	if err == nil {
		return nil
	}
	if obstacle, ok := errors.AsType[*Obstacle](err); ok {
		return obstacle
	}
	return &Obstacle{Reason: err.Error()}
}

func cloneCapabilities(caps Capabilities) Capabilities {
	caps.Features, caps.Missing = slices.Clone(caps.Features), maps.Clone(caps.Missing)
	return caps
}

func (s *shared) engine(name string) *engine {
	for _, e := range s.engines {
		if e.Name() == name {
			return e
		}
	}
	return nil
}

func (s *shared) engineNames() string {
	var names []string
	for _, e := range s.engines {
		names = append(names, e.Name())
	}
	return strings.Join(names, ", ")
}

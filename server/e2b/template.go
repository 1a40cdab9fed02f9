package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"net/http"
	"slices"
	"time"

	"github.com/sandbox/sandbox"
)

// A template is a [Template] that has been checked against the manager's providers.
type template struct {
	// spec has the Persistence that its sandboxes really get.
	spec sandbox.Spec
	// limits are those that a sandbox gets if it asks for none.
	limits sandbox.Limits
	pool   *sandbox.Pool // nil if there is none
}

// addTemplates prepares every template in the options.
func (s *Server) addTemplates(ctx context.Context, m *sandbox.Manager) error {
	for _, name := range slices.Sorted(maps.Keys(s.opts.Templates)) {
		t, err := newTemplate(ctx, m, s.opts.Templates[name], s.opts.Outlive)
		if err != nil {
			return fmt.Errorf("template %q: %w", name, err)
		}
		s.templates[name] = t
	}
	return nil
}

// newTemplate checks a template, finds the engine for it, and starts its pool.
func newTemplate(ctx context.Context, m *sandbox.Manager, written Template, outlive time.Duration) (*template, error) {
	spec := written.Spec
	hasVolume := slices.ContainsFunc(spec.Mounts, func(m sandbox.Mount) bool { return m.Volume != "" })
	if spec.Name != "" || spec.Lifetime != 0 || spec.IdleTimeout != 0 || hasVolume {
		return nil, fmt.Errorf("%w spec: the name, volumes and timeout are for the client to give", sandbox.ErrInvalid)
	}
	levels := []sandbox.Persistence{spec.Persistence}
	if spec.Persistence == sandbox.Ephemeral { // not set, so take the most that an engine can keep
		levels = []sandbox.Persistence{sandbox.Memory, sandbox.Filesystem, sandbox.Ephemeral}
	}
	var route sandbox.Route
	var err error
	for _, level := range levels {
		spec.Persistence = level
		route, err = m.Route(ctx, spec)
		if !errors.Is(err, sandbox.ErrNoProvider) {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	setsOutlive := spec.Outlive != 0 || spec.Reset&sandbox.ResetOutlive != 0
	if outliving := spec; !setsOutlive && spec.Persistence != sandbox.Ephemeral {
		outliving.Outlive = outlive
		if same, err := m.Route(ctx, outliving); err == nil && same.Provider == route.Provider {
			spec = outliving
		}
	}
	t := &template{spec: spec, limits: route.Limits}
	if written.Pool.Min == 0 && written.Pool.Max == 0 {
		return t, nil
	}
	written.Pool.Spec = spec
	if t.pool, err = m.NewPool(ctx, written.Pool); err != nil {
		return nil, err
	}
	return t, nil
}

// limitsWith returns the limits of the template's spec, with the memory and CPUs that a client has chosen.
func (t *template) limitsWith(chosen sandbox.Limits) sandbox.Limits {
	limits := t.spec.Limits
	if chosen.Memory != t.limits.Memory || chosen.CPUs != t.limits.CPUs {
		limits.Memory, limits.CPUs = chosen.Memory, chosen.CPUs
	}
	return limits
}

// ceilingFor returns the most memory and CPUs that a sandbox of the template may have.
func (s *Server) ceilingFor(t *template) (int64, float64) {
	return max(t.limits.Memory, s.opts.Ceiling.Memory), max(t.limits.CPUs, s.opts.Ceiling.CPUs)
}

// clampLimits returns the template's limits, with as much of the memory and CPUs in had as is allowed now.
func (s *Server) clampLimits(t *template, had sandbox.Limits) sandbox.Limits {
	limits := t.limits
	mostMemory, mostCPUs := s.ceilingFor(t)
	limits.Memory = min(had.Memory, mostMemory)
	limits.CPUs = min(had.CPUs, mostCPUs)
	return limits
}

// limitsOf returns base with the CPUs and the memory that a client has asked for. A zero asks for no change.
func (s *Server) limitsOf(t *template, base sandbox.Limits, cpus float64, mebibytes int32) (sandbox.Limits, error) {
	memory := int64(mebibytes) * mebibyte
	mostMemory, mostCPUs := s.ceilingFor(t)
	if memory < 0 || memory > mostMemory || cpus < 0 || cpus > math.Ceil(mostCPUs) {
		return base, statusError(http.StatusForbidden,
			"a sandbox may ask for up to %d MiB and %g CPUs", mostMemory/mebibyte, mostCPUs)
	}
	base.Memory = cmp.Or(memory, base.Memory)
	base.CPUs = cmp.Or(min(cpus, mostCPUs), base.CPUs)
	return base, nil
}

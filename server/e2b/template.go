package e2b

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/sandbox/sandbox"
)

type template struct {
	// spec has its Persistence settled.
	spec sandbox.Spec
	// limits are those that a sandbox gets if it asks for none.
	limits sandbox.Limits
	pool   *sandbox.Pool // nil if there is none
}

func (s *Server) addTemplates(ctx context.Context, m *sandbox.Manager) error {
	for _, name := range slices.Sorted(maps.Keys(s.opts.Templates)) {
		t, err := newTemplate(ctx, m, s.opts.Templates[name])
		if err != nil {
			return fmt.Errorf("template %q: %w", name, err)
		}
		s.templates[name] = t
	}
	return nil
}

func newTemplate(ctx context.Context, m *sandbox.Manager, written Template) (*template, error) {
	t := &template{spec: written.Spec}
	if t.spec.Name != "" || t.spec.Lifetime != 0 || t.spec.IdleTimeout != 0 ||
		slices.ContainsFunc(t.spec.Mounts, func(m sandbox.Mount) bool { return m.Volume != "" }) {
		return nil, fmt.Errorf("%w spec: the name, volumes and timeout are for the client to give", sandbox.ErrInvalid)
	}
	levels := []sandbox.Persistence{sandbox.Memory, sandbox.Filesystem, sandbox.Ephemeral}
	if t.spec.Persistence != sandbox.Ephemeral {
		levels = []sandbox.Persistence{t.spec.Persistence}
	}
	var route sandbox.Route
	var err error
	for _, t.spec.Persistence = range levels {
		if route, err = m.Route(ctx, t.spec); !errors.Is(err, sandbox.ErrNoProvider) {
			break
		}
	}
	if t.limits = route.Limits; err == nil && written.Pool.Min|written.Pool.Max != 0 {
		written.Pool.Spec = t.spec
		t.pool, err = m.NewPool(ctx, written.Pool)
	}
	return t, err
}

// limitsWith returns the spec's, with the two that a client may choose.
func (t *template) limitsWith(chosen sandbox.Limits) sandbox.Limits {
	limits := t.spec.Limits
	if chosen.Memory != t.limits.Memory || chosen.CPUs != t.limits.CPUs {
		limits.Memory, limits.CPUs = chosen.Memory, chosen.CPUs
	}
	return limits
}

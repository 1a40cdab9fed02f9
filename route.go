package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

// A Route is where a [Spec] goes, and why.
type Route struct {
	Provider  string    `json:"provider"`
	Isolation Isolation `json:"isolation"`
	// Limits are those that are enforced; a zero field is not.
	Limits Limits `json:"limits"`
	// Unenforced lists the default limits that the provider cannot enforce.
	Unenforced []Feature `json:"unenforced,omitzero"`
	// Rejected holds the providers that came earlier in the order.
	Rejected []Rejection `json:"rejected,omitzero"`
}

// String explains the route in a few lines.
func (r Route) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "%s (%s)", r.Provider, r.Isolation)
	for _, feature := range r.Unenforced {
		fmt.Fprintf(&text, "\n  the default %s is not enforced", feature)
	}
	return text.String() + describeRejections(r.Rejected)
}

// A Rejection is why one provider cannot take a spec.
type Rejection struct {
	Provider  string     `json:"provider"`
	Obstacles []Obstacle `json:"obstacles"`
}

// A RouteError lists why each provider was rejected. It matches [ErrNoProvider]
// and [errors.ErrUnsupported].
type RouteError struct {
	Rejected []Rejection
}

func (e *RouteError) Error() string {
	return ErrNoProvider.Error() + ":" + describeRejections(e.Rejected)
}

func (e *RouteError) Unwrap() []error { return []error{ErrNoProvider, errors.ErrUnsupported} }

func describeRejections(rejected []Rejection) string {
	var text strings.Builder
	for _, rejection := range rejected {
		for _, obstacle := range rejection.Obstacles {
			fmt.Fprintf(&text, "\n  not %s: %s", rejection.Provider, obstacle.Error())
		}
	}
	return text.String()
}

// Route says which provider [Manager.Create] would use, and creates no sandbox.
// It is the first, in the configured order, whose probed capabilities meet the
// whole spec. If there is none, the error is a [*RouteError].
func (m *Manager) Route(ctx context.Context, spec Spec) (Route, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return Route{}, err
	}
	defer leave()
	_, _, choice, err := m.place(ctx, spec)
	return choice.Route, err
}

type choice struct {
	Route
	engine *engine
	caps   Capabilities
}

func (m *Manager) choose(ctx context.Context, req request) (choice, error) {
	candidates := m.engines
	if req.Provider != "" {
		named := m.engine(req.Provider)
		if named == nil {
			return choice{}, invalid("spec", fmt.Errorf("unknown provider %q: choose from %s", req.Provider, m.engineNames()))
		}
		candidates = []*engine{named}
	}
	var rejected []Rejection
	for _, e := range candidates {
		caps, obstacles := m.consider(ctx, e, req)
		if ctx.Err() != nil {
			return choice{}, context.Cause(ctx)
		}
		if len(obstacles) == 0 {
			route := Route{Provider: e.Name(), Isolation: e.Isolation(), Rejected: rejected}
			route.Limits, route.Unenforced = settleLimits(req.Limits, caps)
			return choice{route, e, caps}, nil
		}
		rejected = append(rejected, Rejection{e.Name(), obstacles})
	}
	return choice{}, &RouteError{rejected}
}

func (m *Manager) consider(ctx context.Context, e *engine, req request) (Capabilities, []Obstacle) {
	if e.Isolation()&req.Isolation == 0 {
		return Capabilities{}, []Obstacle{{
			Reason: fmt.Sprintf("its boundary is %s, and only %s is accepted", e.Isolation(), req.Isolation),
			Remedy: fmt.Sprintf("add %s to the isolation if that is enough", e.Isolation()),
		}}
	}
	caps, obstacle := m.probe(ctx, e)
	if obstacle != nil {
		return caps, []Obstacle{*obstacle}
	}
	var obstacles []Obstacle
	if obstacle, short := keepsLess(caps, req.persistenceNeeded()); short {
		obstacles = append(obstacles, obstacle)
	}
	for _, feature := range req.features() {
		if !caps.Has(feature) {
			obstacles = append(obstacles, lacks(caps, feature))
		}
	}
	return caps, obstacles
}

func (r request) persistenceNeeded() Persistence {
	switch {
	case r.resumes:
		return Memory
	case r.From != "":
		return max(r.Persistence, Filesystem)
	case len(r.Mounts) > 0:
		return max(r.Persistence, Directory)
	}
	return r.Persistence
}

func keepsLess(caps Capabilities, needed Persistence) (_ Obstacle, short bool) {
	if caps.Persistence >= needed {
		return Obstacle{}, false
	}
	obstacle := Obstacle{Reason: fmt.Sprintf("it offers %s persistence, not %s", caps.Persistence, needed), Remedy: caps.NoMorePersistence.Remedy}
	if why := caps.NoMorePersistence.Reason; why != "" {
		obstacle.Reason += ": " + why
	}
	return obstacle, true
}

// features lists what a provider needs in order to take the request.
func (r request) features() []Feature {
	needed := append([]Feature{r.image.Feature()}, r.Require...)
	for _, l := range limits {
		if l.get(r.Limits) > 0 {
			needed = append(needed, l.feature)
		}
	}
	if len(r.Binds) > 0 {
		needed = append(needed, provider.Binds)
	}
	if r.GPUs > 0 {
		needed = append(needed, provider.GPUs)
	}
	if r.usesEgress {
		needed = append(needed, provider.Egress)
	}
	if r.AllowNewPrivileges {
		needed = append(needed, provider.NewPrivileges)
	}
	if needsUsers(r.User) {
		needed = append(needed, provider.Users)
	}
	slices.Sort(needed)
	return slices.Compact(needed)
}

// needsUsers is false for root, which is who runs where there is only one user.
func needsUsers(user string) bool {
	return !slices.Contains([]string{"", "0", "root", "0:0", "root:root"}, user)
}

func lacks(caps Capabilities, feature Feature) Obstacle {
	obstacle, known := caps.Missing[feature]
	switch {
	case !known && feature == provider.GPUs:
		return Obstacle{Reason: "it cannot attach a GPU", Remedy: "use the kubernetes provider, on a cluster that has them"}
	case !known:
		return Obstacle{Reason: fmt.Sprintf("it has no support for %s", feature)}
	}
	obstacle.Reason = fmt.Sprintf("it has no support for %s: %s", feature, obstacle.Reason)
	return obstacle
}

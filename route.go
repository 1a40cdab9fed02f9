package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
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

func routeOf(a description.Actual) Route {
	route := Route{Provider: a.Provider, Isolation: a.Isolation, Limits: a.Limits}
	route.Unenforced = slices.Clone(a.Unenforced)
	for _, r := range a.Rejected {
		route.Rejected = append(route.Rejected, Rejection{r.Provider, slices.Clone(r.Obstacles)})
	}
	return route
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
	// firstStep is the remedy that is most likely to help, if no accepted engine for the image works at all.
	firstStep string
}

func (e *RouteError) Error() string {
	if e.firstStep != "" {
		const format = "%v, since no engine is ready; first %s%s"
		return fmt.Sprintf(format, ErrNoProvider, e.firstStep, describeRejections(e.Rejected))
	}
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

// ProviderStatus is what one provider can do on this host.
type ProviderStatus struct {
	Provider     string       `json:"provider"`
	Isolation    Isolation    `json:"isolation"`
	Capabilities Capabilities `json:"capabilities,omitzero"`
	// Obstacle is set if the provider can do nothing.
	Obstacle *Obstacle `json:"obstacle,omitzero"`
}

// Providers probes every provider, and reports on them in the configured order.
func (m *Manager) Providers(ctx context.Context) (list []ProviderStatus, _ error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	for _, e := range m.engines {
		caps, obstacle := e.Capabilities(ctx)
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		list = append(list, ProviderStatus{e.Name(), e.Isolation(), caps, obstacle})
	}
	return list, nil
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
	p, err := m.place(ctx, spec)
	return routeOf(p.actual), err
}

// A placement is a request with the engine that is to run it.
type placement struct {
	request
	engine *engine.Engine
	actual description.Actual
}

// place resolves the snapshot that a spec starts from, admits the spec, and picks a provider. It creates nothing.
func (m *Manager) place(ctx context.Context, spec Spec) (placement, error) {
	var from catalog.Snapshot
	if spec.From != "" {
		var err error
		if from, err = m.space.FindSnapshot(ctx, spec.From, describeMounts(spec.Mounts)); err != nil {
			return placement{}, err
		}
		if spec, err = m.fillFromSnapshot(spec, from); err != nil {
			return placement{}, err
		}
	}
	req, err := m.admit(spec)
	if err != nil {
		return placement{}, err
	}
	req.from = from
	req.withMemory = from.Memory != nil && !spec.FilesOnly
	return m.choose(ctx, req)
}

// fillFromSnapshot fills in the fields that spec leaves to the snapshot that it starts
// from. The result is still to be admitted, so a snapshot grants nothing.
func (c *core) fillFromSnapshot(spec Spec, from catalog.Snapshot) (Spec, error) {
	if from.Kind == Directory {
		return spec, errs.Invalidf("spec", "snapshot %.12s is of a directory; mount it instead", from.ID)
	}
	if spec.Image == "" && from.Image != c.cfg.DefaultImage {
		// An image that is the host's own files is for the caller to name.
		if ref, _ := imageref.Parse(from.Image); ref.Path != "" || ref.Kind == imageref.Host {
			const format = "snapshot %.12s was taken over %.200q; name that image to allow it"
			return spec, errs.Invalidf("spec", format, from.ID, from.Image)
		}
		spec.Image = from.Image
	}
	if !spec.FilesOnly {
		spec.Image = sameBuild(spec.Image, from.Image)
	}
	spec.User = orInherited(spec.User, from.User, spec.Reset, ResetUser)
	spec.Dir = orInherited(spec.Dir, from.Dir, spec.Reset, ResetDir)
	if from.Memory == nil || spec.FilesOnly {
		return spec, nil
	}
	spec.Provider = cmp.Or(spec.Provider, from.Memory.Provider)
	if spec.Provider != from.Memory.Provider || c.engines.Named(spec.Provider) == nil {
		return spec, fmt.Errorf("%w: the snapshot's memory needs the provider %.64q",
			ErrIncompatible, from.Memory.Provider)
	}
	spec.Limits = description.LimitsOr(spec.Limits, from.Memory.Limits)
	return spec, nil
}

// choose picks the first engine that meets all of a request.
func (c *core) choose(ctx context.Context, req request) (placement, error) {
	candidates := c.engines
	if req.Provider != "" {
		named := c.engines.Named(req.Provider)
		if named == nil {
			return placement{}, errs.Invalidf("spec", "unknown provider %q: choose from %s", req.Provider, c.engines)
		}
		candidates = engine.Set{named}
	}
	var actual description.Actual
	for _, e := range candidates {
		caps, obstacles := req.obstaclesOn(ctx, e)
		if ctx.Err() != nil {
			return placement{}, context.Cause(ctx)
		}
		if len(obstacles) > 0 {
			actual.Rejected = append(actual.Rejected, description.Rejection{Provider: e.Name(), Obstacles: obstacles})
			continue
		}
		actual.Provider = e.Name()
		actual.Isolation = e.Isolation()
		actual.Capabilities = caps
		actual.Limits, actual.Unenforced = description.EnforcedLimits(req.Limits, caps)
		return placement{req, e, actual}, nil
	}
	return placement{}, &RouteError{routeOf(actual).Rejected, req.firstStep(ctx, candidates)}
}

// firstStep returns the remedy to begin with, if none of the accepted engines that run Linux works. A user kernel comes
// first, since it needs neither root nor KVM.
func (r request) firstStep(ctx context.Context, candidates engine.Set) string {
	remedies := map[Isolation]string{}
	for _, e := range candidates {
		if e.Isolation()&r.Isolation&^Wasm == 0 {
			continue
		}
		_, obstacle := e.Capabilities(ctx)
		if obstacle == nil {
			return ""
		}
		remedies[e.Isolation()] = cmp.Or(remedies[e.Isolation()], obstacle.Remedy)
	}
	if len(candidates) == 1 || r.image.Feature() == provider.WasmImages {
		return "" // there is nothing to choose from
	}
	return cmp.Or(remedies[UserKernel], remedies[Container], remedies[MicroVM])
}

// obstaclesOn says why an engine cannot take the request. It probes only an engine whose boundary is accepted.
func (r request) obstaclesOn(ctx context.Context, e *engine.Engine) (_ Capabilities, obstacles []Obstacle) {
	if e.Isolation()&r.Isolation == 0 {
		return Capabilities{}, []Obstacle{{
			Reason: fmt.Sprintf("the engine's boundary is %s, and only %s is accepted", e.Isolation(), r.Isolation),
			Remedy: fmt.Sprintf("add %s to the isolation if that is enough", e.Isolation()),
		}}
	}
	caps, obstacle := e.Capabilities(ctx)
	if obstacle != nil {
		return caps, []Obstacle{*obstacle}
	}
	caps = description.CapabilitiesUnder(caps, r.Require)
	if obstacle := description.MissingPersistence(caps, r.persistenceNeeded()); obstacle != nil {
		obstacles = append(obstacles, *obstacle)
	}
	for _, feature := range r.featuresNeeded() {
		if obstacle := description.MissingFeature(caps, feature); obstacle != nil {
			obstacles = append(obstacles, *obstacle)
		}
	}
	return caps, obstacles
}

// persistenceNeeded is more than Spec.Persistence if the sandbox starts from stored state.
func (r request) persistenceNeeded() Persistence {
	switch {
	case r.withMemory:
		return Memory
	case r.From != "":
		return max(r.Persistence, Filesystem)
	case len(r.Mounts) > 0:
		return max(r.Persistence, Directory)
	}
	return r.Persistence
}

// featuresNeeded lists the features that the request names or implies.
func (r request) featuresNeeded() []Feature {
	needed := append([]Feature{r.image.Feature()}, r.Require...)
	for _, l := range description.Limits {
		if l.Get(r.Limits) > 0 {
			needed = append(needed, l.Feature)
		}
	}
	for feature, isImplied := range map[Feature]bool{
		provider.Binds:         len(r.Binds) > 0,
		provider.BindSockets:   slices.ContainsFunc(r.Binds, func(b Bind) bool { return b.Sockets }),
		provider.Outlive:       r.Outlive > 0,
		provider.GPUs:          r.GPUs > 0,
		provider.Egress:        r.usesEgress,
		provider.NewPrivileges: r.AllowNewPrivileges,
		provider.Users:         description.NeedsUsers(r.User),
	} {
		if isImplied {
			needed = append(needed, feature)
		}
	}
	slices.Sort(needed)
	return slices.Compact(needed)
}

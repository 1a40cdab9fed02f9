package compose

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"regexp"
	"slices"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/provider"
)

// GroupOptions say how a project is to run.
type GroupOptions struct {
	// Name is the group's, with no dot. A named group keeps each volume as NAME.VOLUME, and any other loses them at
	// its end.
	Name string
	// Base is what every member's spec starts from: its boundary, its egress policy and the like. A file can lower the
	// limits, and cannot raise them.
	Base sandbox.Spec
	// Build builds a service's image. The default is [build.Build].
	Build func(context.Context, *sandbox.Manager, build.Options) (build.Image, error)
}

// groupName has no dot, so that no project can name another group's volume.
var groupName = regexp.MustCompile(`^([A-Za-z0-9][\w-]*)?$`)

// Group builds the images that the project needs, and returns the spec for [sandbox.Manager.StartGroup].
func (p *Project) Group(ctx context.Context, m *sandbox.Manager, opts GroupOptions) (sandbox.GroupSpec, error) {
	group := sandbox.GroupSpec{Name: opts.Name}
	if !groupName.MatchString(opts.Name) {
		return group, fmt.Errorf("%w: a group's name has only letters, digits, '_' and '-'", sandbox.ErrInvalid)
	}
	for _, s := range p.Services {
		member := s.member(opts)
		if s.Image == "" {
			image, err := s.buildImage(ctx, m, opts)
			if err != nil {
				return group, fmt.Errorf("service %s: %w", s.Name, err)
			}
			member.Spec.Image = image.Ref
		}
		group.Members = append(group.Members, member)
	}
	return group, nil
}

func (s Service) buildImage(ctx context.Context, m *sandbox.Manager, opts GroupOptions) (build.Image, error) {
	o := s.Build
	o.Name = fmt.Sprintf("compose/%.8x", sha256.Sum256(fmt.Append(nil, opts.Name, " ", s.Name, " ", o.Context)))
	o.Spec = opts.Base
	o.Spec.Persistence, o.Spec.Lifetime = sandbox.Ephemeral, 0 // those are the members' own
	if opts.Build == nil {
		return build.Build(ctx, m, o)
	}
	return opts.Build(ctx, m, o)
}

// member lays what the file says over the base.
func (s Service) member(opts GroupOptions) sandbox.Member {
	m, spec, most := s.Member, opts.Base, sandbox.DefaultLimits()
	spec.Image, spec.User, spec.Dir = s.Image, s.Spec.User, s.Spec.Dir
	spec.Env = description.Merged(s.Spec.Env, opts.Base.Env)
	for _, secret := range spec.Egress.Secrets {
		delete(spec.Env, secret.Name) // the placeholder takes its place
	}
	for _, broker := range spec.Egress.Brokers {
		delete(spec.Env, broker.Name)
	}
	lower(&spec.Limits.Memory, s.Spec.Limits.Memory, most.Memory)
	lower(&spec.Limits.CPUs, s.Spec.Limits.CPUs, most.CPUs)
	lower(&spec.Limits.Processes, s.Spec.Limits.Processes, most.Processes)
	if s.isIsolated {
		spec.Egress = boundsOf(spec.Egress)
	}
	if len(s.Ports) > 0 {
		spec.Require = append(slices.Clip(spec.Require), provider.Ports)
	}
	spec.Mounts = slices.Clone(spec.Mounts)
	for _, v := range s.volumes {
		v.Volume = opts.Name + "." + v.Volume
		if opts.Name == "" {
			v.Volume = ""
		}
		spec.Mounts = append(spec.Mounts, v)
	}
	m.Spec, m.Prepare = spec, s.makeCopies
	return m
}

// boundsOf returns a policy that allows nothing. Its bounds still hold for links, and for what a person approves.
func boundsOf(p egress.Policy) egress.Policy {
	return egress.Policy{
		Deny: p.Deny, Groups: p.Groups, InspectAll: p.InspectAll, Strict: p.Strict,
		MaxConnections: p.MaxConnections, MaxBytes: p.MaxBytes, MaxTokens: p.MaxTokens,
	}
}

// lower sets a limit to what the file asks for, if that is less than it would be.
func lower[T int | int64 | float64](limit *T, asked, standard T) {
	if most := cmp.Or(*limit, standard); asked > 0 && (asked < most || most == sandbox.Unlimited) {
		*limit = asked
	}
}

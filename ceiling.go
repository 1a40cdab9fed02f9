package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A Ceiling is the most that any [Spec] may ask for. Set one wherever specs
// come from files or clients. What it does not mention is denied.
type Ceiling struct {
	// Isolation is the boundaries that may be used.
	Isolation Isolation
	// Images may be used besides [Config.DefaultImage]. One that ends in "/*"
	// allows everything below it, and one that ends in ":*" any tag.
	Images []string
	// Binds lists the host directories that may be bound, with all below them.
	// Their Guest fields are ignored.
	Binds []Bind
	// Limits are the highest that may be set; a zero field stands for the
	// default. One that is set here must be enforced, asked for or not.
	Limits Limits
	// GPUs is the most that one sandbox may have.
	GPUs int
	// Egress bounds hosts, routes and secrets, as [egress.Policy.Under] describes.
	Egress egress.Policy
	// AllowNewPrivileges permits the field of that name in a Spec.
	AllowNewPrivileges bool
}

// resolved returns a copy whose paths can be compared with those of a spec.
func (c *Ceiling) resolved() (*Ceiling, error) {
	if err := errors.Join(checkLimits(c.Limits), c.Egress.Check()); err != nil {
		return nil, err
	}
	out := *c
	out.Images, out.Binds = slices.Clone(c.Images), slices.Clone(c.Binds)
	var err error
	for i, pattern := range c.Images {
		if out.Images[i], err = resolvePattern(pattern); err != nil {
			return nil, err
		}
	}
	for i, bind := range c.Binds {
		if out.Binds[i], err = resolveBind(bind); err != nil {
			return nil, err
		}
	}
	return &out, nil
}

func resolvePattern(pattern string) (string, error) {
	base, wildcard := pattern, ""
	if strings.HasSuffix(pattern, "/*") || strings.HasSuffix(pattern, ":*") {
		base, wildcard = pattern[:len(pattern)-2], pattern[len(pattern)-2:]
	}
	if strings.Contains(base, "*") {
		return "", fmt.Errorf(`image pattern %q: "*" can only come last, after "/" or ":"`, pattern)
	}
	ref, err := imageref.Parse(base)
	if wildcard != "" && ref.Path == "" {
		return pattern, nil // the start of a registry reference
	}
	if err == nil {
		ref, err = ref.Resolved()
	}
	return ref.String() + wildcard, err
}

func (c *Ceiling) allowsImage(ref imageref.Ref) bool {
	return slices.ContainsFunc(c.Images, func(pattern string) bool {
		prefix, wild := strings.CutSuffix(filepath.ToSlash(pattern), "*")
		rest, ok := strings.CutPrefix(filepath.ToSlash(ref.String()), prefix)
		switch {
		case !ok || !wild:
			return ok && rest == ""
		case strings.HasSuffix(prefix, ":"):
			return !strings.Contains(rest, "/") // or the "tag" would be a port, and the name a host
		default:
			return ref.Tag == "" || len(prefix) <= len(ref.Kind)+len(ref.Path)
		}
	})
}

func (c *Ceiling) allowsBind(bind Bind) bool {
	return slices.ContainsFunc(c.Binds, func(allowed Bind) bool {
		return hostfs.Contains(allowed.Host, bind.Host) && (allowed.Writable || !bind.Writable)
	})
}

// narrow holds the fields of spec that are not paths to the ceiling.
func (c *Ceiling) narrow(spec *Spec) error {
	allowed := orDefault(c.Isolation)
	if spec.Isolation&allowed == 0 {
		return fmt.Errorf("isolation %s; it allows %s", spec.Isolation, allowed)
	}
	spec.Isolation &= allowed
	if spec.AllowNewPrivileges && !c.AllowNewPrivileges {
		return errors.New("new privileges")
	}
	if spec.GPUs > c.GPUs {
		return fmt.Errorf("%d GPUs; it allows %d", spec.GPUs, c.GPUs)
	}
	return c.narrowLimits(&spec.Limits)
}

func (c *Ceiling) narrowLimits(wanted *Limits) error {
	for _, l := range limits {
		asked, set, standard := l.get(*wanted), l.get(c.Limits), l.get(DefaultLimits())
		switch most := cmp.Or(set, standard); {
		case most == Unlimited:
		case asked == Unlimited, asked > most:
			return fmt.Errorf("a %s limit above %s", l.name, l.format(most))
		case asked == 0 && set != 0:
			l.set(wanted, min(set, standard))
		}
	}
	return nil
}

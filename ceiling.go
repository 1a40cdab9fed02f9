package sandbox

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A Ceiling is the most that any [Spec] may ask for. Set one wherever specs
// come from files or clients. What it does not mention is denied.
type Ceiling struct {
	// Isolation is the boundaries that may be used.
	Isolation Isolation
	// Images may be used besides [Config.DefaultImage]. One that ends in "/*"
	// allows everything below it, and one that ends in ":*" any tag.
	Images []string
	// Binds lists the host paths that may be bound, with all below them, except for a single file that has another
	// owner than its directory.
	// Their Guest fields are ignored.
	Binds []Bind
	// Limits are the highest that may be set; a zero field stands for the
	// default. One that is set here must be enforced, asked for or not.
	Limits Limits
	// GPUs is the most that one sandbox may have.
	GPUs int
	// Egress bounds hosts, routes, credentials and links, as [egress.Policy.Under] describes.
	Egress egress.Policy
	// AllowNewPrivileges permits the field of that name in a Spec.
	AllowNewPrivileges bool
	// Containers permits [provider.Containers] in [Spec.Require].
	Containers bool
}

// A request is a Spec that is valid and within the ceiling, with its defaults filled in and its host paths resolved.
type request struct {
	Spec
	image imageref.Ref
	// usesEgress says that the sandbox needs a gateway. Without one it has no network.
	usesEgress bool
	// from is the snapshot that Spec.From names, and withMemory says that its memory is to be resumed.
	from       catalog.Snapshot
	withMemory bool
}

// admit checks a spec, and holds it to the ceiling.
func (m *Manager) admit(spec Spec) (request, error) {
	spec = spec.clone()
	spec.Image = cmp.Or(spec.Image, m.cfg.DefaultImage)
	spec.Isolation = orDefault(spec.Isolation)
	if err := spec.check(); err != nil {
		return request{}, errs.Invalid("spec", err)
	}
	// Nobody renews the lease meanwhile, and another machine must not start the sandbox's twin.
	if most := m.cfg.LeaseTime / 2; m.cfg.ShareNames && spec.Outlive > most {
		const format = "where names are shared, a sandbox can outlive its owner by half of Config.LeaseTime, which is %v"
		return request{}, errs.Invalidf("spec", format, most)
	}
	if ceiling := m.cfg.Ceiling; ceiling != nil {
		if err := ceiling.narrow(&spec); err != nil {
			return request{}, errs.Wrap(ErrOverCeiling, err)
		}
	}
	image, err := m.admitImage(spec.Image)
	if err != nil {
		return request{}, err
	}
	// The reference is stored, and read by processes with other working directories.
	if spec.Image != m.cfg.DefaultImage || image.Kind == imageref.Built {
		spec.Image = image.String()
	}
	for i, bind := range spec.Binds {
		if spec.Binds[i], err = m.admitBind(bind); err != nil {
			return request{}, err
		}
	}
	usesEgress := m.needsGateway(spec.Egress) || slices.Contains(spec.Require, provider.Egress)
	if spec.Egress, err = m.admitEgress(spec.Egress); err != nil {
		return request{}, err
	}
	return request{Spec: spec, image: image, usesEgress: usesEgress}, nil
}

// admitImage resolves an image's reference. Under a ceiling, a path that does not
// resolve is denied like any other, so that a client cannot use the error to explore the host.
func (m *Manager) admitImage(text string) (imageref.Ref, error) {
	ref, err := imageref.Parse(text)
	if err != nil {
		return ref, errs.Invalid("spec", err)
	}
	ref, err = ref.Resolved()
	ceiling := m.cfg.Ceiling
	if ceiling != nil && !m.needsNoAllowance(text, ref) && (err != nil || !ceiling.allowsImage(ref)) {
		return ref, fmt.Errorf("%w: image %q", ErrOverCeiling, text)
	}
	switch {
	case err != nil:
		return ref, err
	case ref.Kind == imageref.Built:
		return m.pinBuilt(ref)
	case ref.Kind == imageref.Dir:
		return ref, m.checkHostPath(ref.Path)
	}
	return ref, nil
}

// needsNoAllowance reports whether an image is the default one, a build of that, or a step of a build whose base was
// admitted.
func (m *Manager) needsNoAllowance(text string, ref imageref.Ref) bool {
	if ref.Kind != imageref.Built {
		return text == m.cfg.DefaultImage
	}
	defaultRef, _ := imageref.Parse(m.cfg.DefaultImage) // without one, it matches nothing
	defaultRef, _ = defaultRef.Resolved()
	return m.images.IsLent(ref.Name) || ref.AsBuilt() == defaultRef.AsBuilt()
}

// admitBind is like admitImage for a bind.
func (c *core) admitBind(asked Bind) (Bind, error) {
	bind, err := resolveBind(asked)
	if ceiling := c.cfg.Ceiling; ceiling != nil && (err != nil || !ceiling.allowsBind(bind)) {
		return bind, fmt.Errorf("%w: bind of %q", ErrOverCeiling, asked.Host)
	}
	if err != nil {
		return bind, errs.Invalid("spec", err)
	}
	return bind, c.checkHostPath(bind.Host)
}

func resolveBind(bind Bind) (Bind, error) {
	host, err := hostfs.Resolve(bind.Host)
	if err != nil {
		return bind, fmt.Errorf("bind of %s: %w", bind.Host, fileops.Cause(err))
	}
	info, err := os.Stat(host)
	switch {
	case err != nil:
		return bind, fmt.Errorf("bind of %s: %w", bind.Host, fileops.Cause(err))
	case info.Mode().Type() == fs.ModeSocket && !bind.Sockets:
		return bind, fmt.Errorf("bind of %s: that is a socket, and needs Bind.Sockets", bind.Host)
	case info.Mode().Type()&^(fs.ModeDir|fs.ModeSocket) != 0:
		return bind, fmt.Errorf("bind of %s: only a directory, a regular file or a socket can be bound", bind.Host)
	}
	bind.Host = host
	bind.Guest = path.Clean(bind.Guest)
	return bind, nil
}

// checkHostPath refuses a resolved path that would show a guest the manager's own files.
func (c *core) checkHostPath(dir string) error {
	for _, private := range []string{c.stateDir.Path, c.stateDir.Cache, c.cfg.MemoryDir} {
		if hostfs.Contains(dir, private) || hostfs.Contains(private, dir) {
			const format = "%s would let the guest reach the manager's own files in %s; move one of the two"
			return errs.Invalidf("host path", format, dir, private)
		}
	}
	return nil
}

func (c *core) needsGateway(p egress.Policy) bool {
	hasRules := len(p.Allow)+len(p.Deny)+len(p.Routes)+len(p.Secrets)+len(p.Brokers)+len(p.Links) > 0
	return p.AllowAll || hasRules || c.cfg.Egress.Approve != nil
}

// admitEgress checks a policy, and returns it with the ceiling's rules added.
func (c *core) admitEgress(policy egress.Policy) (egress.Policy, error) {
	if err := policy.Check(); err != nil {
		return policy, errs.Invalid("spec", err)
	}
	if err := checkLinks(policy.Links); err != nil {
		return policy, err
	}
	if c.cfg.Ceiling == nil {
		return policy, nil
	}
	policy, err := policy.Under(c.cfg.Ceiling.Egress)
	if err != nil {
		return policy, errs.Wrap(ErrOverCeiling, err)
	}
	return policy, nil
}

// resolved returns a copy whose paths can be compared with those of a spec.
func (c *Ceiling) resolved() (_ *Ceiling, err error) {
	if err := errors.Join(description.CheckLimits(c.Limits), c.Egress.Check()); err != nil {
		return nil, err
	}
	out := *c
	out.Images = slices.Clone(c.Images)
	for i, pattern := range c.Images {
		if out.Images[i], err = resolvePattern(pattern); err != nil {
			return nil, err
		}
	}
	out.Binds = slices.Clone(c.Binds)
	for i, bind := range c.Binds {
		if out.Binds[i], err = resolveBind(bind); err != nil {
			return nil, err
		}
	}
	return &out, nil
}

// resolvePattern resolves one of [Ceiling.Images], and keeps its wildcard.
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
		return pattern, nil // the start of a registry's reference
	}
	if err != nil {
		return "", err
	}
	ref, err = ref.Resolved()
	return ref.String() + wildcard, err
}

func (c *Ceiling) allowsImage(ref imageref.Ref) bool {
	ref.Digest = "" // a built image's name stands for all its builds
	return slices.ContainsFunc(c.Images, func(pattern string) bool {
		prefix, hasWildcard := strings.CutSuffix(filepath.ToSlash(pattern), "*")
		rest, matches := strings.CutPrefix(filepath.ToSlash(ref.String()), prefix)
		switch {
		case !matches:
			return false
		case !hasWildcard:
			return rest == ""
		case strings.HasSuffix(prefix, ":"):
			return !strings.Contains(rest, "/") // or the "tag" would be a port, and the name a host
		}
		// The pattern must match within the path, and not run on into the tag.
		return ref.Tag == "" || len(prefix) <= len(ref.Kind)+len(ref.Path)
	})
}

func (c *Ceiling) allowsBind(bind Bind) bool {
	return slices.ContainsFunc(c.Binds, func(allowed Bind) bool {
		isBelow := hostfs.Contains(allowed.Host, bind.Host) && !isOtherUsersFile(bind.Host)
		return (bind.Host == allowed.Host || isBelow) &&
			(allowed.Writable || !bind.Writable) && (allowed.Sockets || !bind.Sockets)
	})
}

// isOtherUsersFile reports whether a host path is a single file with another owner than its directory. A guest acts as
// the owner of what is bound, so a bind of that file would give it more than one of the directory.
func isOtherUsersFile(name string) bool {
	file, fileErr := os.Stat(name)
	dir, dirErr := os.Stat(filepath.Dir(name))
	if fileErr != nil || dirErr != nil {
		return true
	}
	fileUID, fileGID := fileops.Owner(file)
	dirUID, dirGID := fileops.Owner(dir)
	return !file.IsDir() && (fileUID != dirUID || fileGID != dirGID)
}

// narrow holds the fields of spec that are not paths or rules to the ceiling.
func (c *Ceiling) narrow(spec *Spec) error {
	allowed := orDefault(c.Isolation)
	if spec.Isolation&allowed == 0 {
		return fmt.Errorf("isolation %s; the ceiling allows %s", spec.Isolation, allowed)
	}
	spec.Isolation &= allowed
	if spec.AllowNewPrivileges && !c.AllowNewPrivileges {
		return errors.New("new privileges")
	}
	if slices.Contains(spec.Require, provider.Containers) && !c.Containers {
		return errors.New("containers")
	}
	if spec.GPUs > c.GPUs {
		return fmt.Errorf("%d GPUs; the ceiling allows %d", spec.GPUs, c.GPUs)
	}
	return c.narrowLimits(&spec.Limits)
}

// narrowLimits refuses a limit above the ceiling's, and sets each that the ceiling sets and wanted does not.
func (c *Ceiling) narrowLimits(wanted *Limits) error {
	for _, l := range description.Limits {
		asked, own, standard := l.Get(*wanted), l.Get(c.Limits), l.Get(DefaultLimits())
		switch most := cmp.Or(own, standard); {
		case most == Unlimited:
		case asked == Unlimited, asked > most:
			return fmt.Errorf("a %s limit above %s", l.Name, l.Format(most))
		case asked == 0 && own != 0:
			l.Set(wanted, min(own, standard))
		}
	}
	return nil
}

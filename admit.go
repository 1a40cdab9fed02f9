package sandbox

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/internal/engine/imageref"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// A request is a Spec that is valid and within the ceiling, with its defaults
// filled in and its host paths resolved.
type request struct {
	Spec
	image      imageref.Ref
	usesEgress bool
	// resumes says that the memory in From is to go on.
	resumes bool
}

func (m *Manager) admit(spec Spec) (request, error) {
	spec = spec.clone()
	spec.Image = cmp.Or(spec.Image, m.cfg.DefaultImage)
	spec.Isolation = orDefault(spec.Isolation)
	if err := spec.check(); err != nil {
		return request{}, invalid("spec", err)
	}
	if ceiling := m.cfg.Ceiling; ceiling != nil {
		if err := ceiling.narrow(&spec); err != nil {
			return request{}, fmt.Errorf("%w: %w", ErrOverCeiling, err)
		}
	}
	image, err := m.admitImage(spec.Image)
	if err != nil {
		return request{}, err
	}
	if spec.Image != m.cfg.DefaultImage { // it is stored, for a process that has another working directory
		spec.Image = image.String()
	}
	for i, bind := range spec.Binds {
		if spec.Binds[i], err = m.admitBind(bind); err != nil {
			return request{}, err
		}
	}
	usesEgress := m.usesEgress(spec.Egress) || slices.Contains(spec.Require, provider.Egress)
	spec.Egress, err = m.admitEgress(spec.Egress)
	return request{Spec: spec, image: image, usesEgress: usesEgress}, err
}

// Under a ceiling, a path that does not resolve is denied like any other, so
// that a client cannot use the error to explore the host.

func (m *Manager) admitImage(text string) (imageref.Ref, error) {
	ref, err := imageref.Parse(text)
	if err != nil {
		return ref, invalid("spec", err)
	}
	ref, err = ref.Resolved()
	if c := m.cfg.Ceiling; c != nil && text != m.cfg.DefaultImage && (err != nil || !c.allowsImage(ref)) {
		return ref, fmt.Errorf("%w: image %q", ErrOverCeiling, text)
	}
	if err != nil {
		return ref, err
	}
	if ref.Kind == imageref.Dir {
		return ref, m.checkHidesState(ref.Path)
	}
	return ref, nil
}

func (m *Manager) admitBind(asked Bind) (Bind, error) {
	bind, err := resolveBind(asked)
	if c := m.cfg.Ceiling; c != nil && (err != nil || !c.allowsBind(bind)) {
		return bind, fmt.Errorf("%w: bind of %q", ErrOverCeiling, asked.Host)
	}
	if err != nil {
		return bind, invalid("spec", err)
	}
	return bind, m.checkHidesState(bind.Host)
}

func (m *Manager) checkHidesState(dir string) error {
	for _, private := range []string{m.state.Path, m.state.Cache, m.cfg.MemoryDir} {
		if hostfs.Contains(dir, private) || hostfs.Contains(private, dir) {
			return invalid("host path", fmt.Errorf("%s would let the guest reach the manager's own files in %s; move one of the two", dir, private))
		}
	}
	return nil
}

package e2b

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/snapshot"
)

// An origin is what a new sandbox starts from, beside its template's spec.
type origin struct {
	// snapshot is a client's own, or else the memory of a built template after its start command.
	snapshot snapshot.ID
	// startup is that template's. It is run where the memory cannot be had.
	startup startup
}

// A builtImage is what a built template has in the place of its operator's template's own.
type builtImage struct {
	// Alias is the built template's name, and Ref the image of one of its builds.
	Alias string `json:"alias"`
	Ref   string `json:"ref"`
}

// applyTo returns the spec of an operator's template with b, if that is set. The image has the user and the directory.
func (b builtImage) applyTo(spec sandbox.Spec) sandbox.Spec {
	if b.Ref != "" {
		spec.Image, spec.User, spec.Dir = b.Ref, "", ""
		spec.From, spec.FilesOnly = "", false
	}
	return spec
}

// findOrigin looks up what a client has named in r.Origin: an operator's template, a built one, or a snapshot. It
// completes r from that.
func (s *Server) findOrigin(t *tenant, r *record) (origin, error) {
	if name := strings.TrimSuffix(r.Origin, ":"+defaultTag); s.templates[name] != nil {
		r.Template = name
		return origin{}, nil
	}
	name, tag, _ := strings.Cut(r.Origin, ":")
	built, err := s.findTemplate(t, name)
	if err == nil {
		b, err := built.readyBuild(tag)
		r.Template, r.Origin, r.Limits = b.Template, built.ID, b.Limits
		r.Built = builtImage{Alias: built.Name, Ref: b.Image}
		return origin{snapshot: b.Memory, startup: b.Startup}, err
	}
	if !isNotFound(err) {
		return origin{}, err
	}
	saved, err := s.findSnapshot(t, r.Origin)
	r.Template, r.Built, r.Limits = saved.Template, saved.Built, saved.Limits
	r.Env = merged(saved.Env, r.Env)
	return origin{snapshot: saved.ID}, err
}

// imageFor returns an image as a tenant's manager can name it. One that the operator has built is in another namespace.
func (s *Server) imageFor(ctx context.Context, t *tenant, image string, own builtImage) (string, error) {
	if image == own.Ref || !strings.HasPrefix(image, "built:") {
		return image, nil
	}
	copied, err := build.Copy(ctx, s.operator, t.manager, image)
	return "built:" + copied.Name, err
}

// create starts a sandbox from the origin, with a client's volumes.
func (o origin) create(
	ctx context.Context, m *sandbox.Manager, spec sandbox.Spec, volumes []sandbox.Mount,
) (sandbox.Sandbox, error) {
	if o.snapshot != "" {
		resumed := spec
		resumed.From, resumed.FilesOnly = o.snapshot, false
		resumed.Mounts = volumes // the snapshot has the template's mounts in it
		sb, err := m.Create(ctx, resumed)
		// A template's memory may be of an engine that has since been upgraded.
		isUnusable := errors.Is(err, sandbox.ErrIncompatible) || errors.Is(err, sandbox.ErrNotFound)
		if !isUnusable || o.startup == (startup{}) {
			return sb, err
		}
	}
	spec.Mounts = slices.Concat(spec.Mounts, volumes)
	sb, err := m.Create(ctx, spec)
	if err != nil {
		return nil, err
	}
	if err := o.startup.run(ctx, sb, io.Discard); err != nil {
		return nil, errors.Join(err, sb.Close())
	}
	return sb, nil
}

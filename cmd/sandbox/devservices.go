package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/compose"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
)

// A dev container that names a Compose file is one of its services. The others run beside it as a group, for as long as
// it runs. They are kept under its name, if it has one.

// readServices loads the Compose files, if there are any, and takes the container's own image, user and variables from
// its service.
func (d *devContainer) readServices(ctx context.Context) (err error) {
	if len(d.Compose.Files) == 0 {
		return nil
	}
	if d.project, err = loadProject(ctx, d.Compose); err != nil {
		return err
	}
	isOwn := func(name string) bool { return name == d.Compose.Workspace }
	i := slices.IndexFunc(d.project.Services, func(s compose.Service) bool { return isOwn(s.Name) })
	if i < 0 {
		return fmt.Errorf("the Compose file has no service %.80q", d.Compose.Workspace)
	}
	own := d.project.Services[i]
	d.project.Services = slices.Delete(d.project.Services, i, i+1)
	d.Image, d.Build, d.User = own.Image, own.Build, cmp.Or(d.User, own.Spec.User)
	d.Env = description.Merged(own.Spec.Env, d.Env)
	leadsToOwn := func(l egress.Link) bool { return isOwn(l.Name) }
	d.links = slices.DeleteFunc(own.Links, leadsToOwn)
	for i := range d.project.Services {
		s := &d.project.Services[i]
		s.Links = slices.DeleteFunc(s.Links, leadsToOwn)
		s.Needs = slices.DeleteFunc(s.Needs, isOwn)
		s.After = slices.DeleteFunc(s.After, isOwn)
	}
	return nil
}

// startServices starts the other services, and links spec to them.
func (d *devContainer) startServices(ctx context.Context, m *sandbox.Manager, spec *sandbox.Spec) error {
	if d == nil || d.project == nil || len(d.project.Services) == 0 {
		return nil
	}
	name := strings.ReplaceAll(cmp.Or(spec.Name, "dev-"+strings.ToLower(rand.Text()[:8])), ".", "_")
	base := sandbox.Spec{
		Isolation: spec.Isolation, Provider: spec.Provider, Pull: spec.Pull, Limits: spec.Limits, Egress: spec.Egress,
	}
	group, err := d.project.Group(ctx, m, compose.GroupOptions{Name: name, Base: base, Build: buildWithProgress})
	if err != nil {
		return err
	}
	started, err := m.StartGroup(ctx, group)
	if err != nil {
		return err
	}
	isKept := spec.Name != ""
	d.stop = func(ctx context.Context) error {
		if err := started.Close(); err != nil || isKept {
			return err
		}
		return (&downFlags{removesVolumes: true}).down(ctx, m, name)
	}
	spec.Egress.Links = slices.Clone(spec.Egress.Links)
	for _, link := range d.links {
		link.Name = name + "-" + link.Name
		spec.Egress.Links = append(spec.Egress.Links, link)
	}
	return nil
}

// stopServices ends what startServices has started.
func (d *devContainer) stopServices(ctx context.Context) error {
	if d == nil || d.stop == nil {
		return nil
	}
	defer func() { d.stop = nil }()
	return d.stop(context.WithoutCancel(ctx))
}

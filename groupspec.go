package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
)

// The labels that every member of a group has.
const (
	GroupLabel  = "sandbox.group"
	MemberLabel = "sandbox.member"
)

const maxMembers = 64

// A GroupSpec describes sandboxes that work together, such as an application and its database.
type GroupSpec struct {
	// Name, if set, makes the members persistent, as NAME-MEMBER. Their persistence is then [Filesystem] by default.
	Name    string
	Members []Member
}

// A Member is one sandbox of a group, with the command that it is for.
type Member struct {
	// Name is what the group calls it.
	Name string
	// Spec has no Name or Outlive.
	Spec Spec
	// Links lead to other members, by their names. In a fork they lead to the fork's own.
	Links []egress.Link

	// Prepare, if set, is called once in a new sandbox, before its command.
	Prepare func(context.Context, Sandbox) error
	// Cmd is the member's command. If it has no Args, they are the image's [Startup.Args] for Args. If there are none of
	// those either, the member only waits for calls. Cmd's input and output are not a fork's.
	Cmd  Cmd
	Args []string

	// A member is ready once its command has started, Port, if set, accepts connections, and its health check passes.
	// Health takes the place of the image's check, and an empty one turns that off.
	Port   int
	Health *Health
	// RunsOnce is for a job, such as a migration. It is ready once its command has exited with 0.
	RunsOnce bool
	// Needs names the members that must be ready before this one's command starts, and After those that need only have
	// started.
	Needs, After []string
}

func (g GroupSpec) check() error {
	if len(g.Members) == 0 || len(g.Members) > maxMembers {
		return fmt.Errorf("a group has from 1 to %d members", maxMembers)
	}
	byName := map[string]Member{}
	for _, m := range g.Members {
		if _, isRepeated := byName[m.Name]; isRepeated {
			return fmt.Errorf("two members are called %.80q", m.Name)
		}
		byName[m.Name] = m
	}
	for _, m := range g.Members {
		if err := m.check(byName); err != nil {
			return fmt.Errorf("member %.80q: %w", m.Name, err)
		}
	}
	return checkOrder(g.Members)
}

func (m Member) check(all map[string]Member) error {
	if m.Spec.Name != "" || m.Spec.Outlive != 0 {
		return errors.New("its spec cannot have a Name or Outlive")
	}
	named := slices.Concat(m.Needs, m.After)
	for _, l := range m.Links {
		named = append(named, l.Name)
	}
	for _, name := range named {
		if _, exists := all[name]; !exists {
			return fmt.Errorf("there is no member %.80q", name)
		}
	}
	return errors.Join(catalog.CheckName(m.Name), egress.Policy{Links: m.Links}.Check())
}

// checkOrder refuses members that wait for each other.
func checkOrder(members []Member) error {
	waiting := slices.Clone(members)
	for len(waiting) > 0 {
		isWaiting := func(name string) bool {
			return slices.ContainsFunc(waiting, func(m Member) bool { return m.Name == name })
		}
		i := slices.IndexFunc(waiting, func(m Member) bool {
			return !slices.ContainsFunc(slices.Concat(m.Needs, m.After), isWaiting)
		})
		if i < 0 {
			return fmt.Errorf("member %q waits for members that wait for each other", waiting[0].Name)
		}
		waiting = slices.Delete(waiting, i, i+1)
	}
	return nil
}

// specFor returns a member's spec, with its name, its labels and what its links need.
func (g GroupSpec) specFor(m Member) Spec {
	spec := m.Spec.clone()
	spec.Labels = description.Merged(spec.Labels, map[string]string{GroupLabel: g.Name, MemberLabel: m.Name})
	if g.Name != "" {
		spec.Name = g.Name + "-" + m.Name
	}
	if len(m.Links) > 0 {
		spec.Require = append(spec.Require, provider.Egress)
	}
	isLinked := slices.ContainsFunc(g.Members, func(other Member) bool {
		return slices.ContainsFunc(other.Links, func(l egress.Link) bool { return l.Name == m.Name })
	})
	if isLinked || m.Port != 0 {
		spec.Require = append(spec.Require, provider.Ports)
	}
	return spec
}

// linksInGroup returns the member's links as its gateway has them.
func (m Member) linksInGroup() (links []egress.Link) {
	for _, l := range m.Links {
		links = append(links, egress.Link{Name: memberPrefix + l.Name, Alias: cmp.Or(l.Alias, l.Name), Ports: l.Ports})
	}
	return links
}

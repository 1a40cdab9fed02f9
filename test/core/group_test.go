package core_test

import (
	"context"
	"math"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

func groupOf(names ...string) (spec sandbox.GroupSpec) {
	for _, name := range names {
		spec.Members = append(spec.Members, sandbox.Member{Name: name, Spec: sized(1, 1)})
	}
	return spec
}

func TestTheBudgetAdmitsAllOfAGroupOrNone(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		budget := sandbox.Budget{Sandboxes: 3, Memory: sandbox.Unlimited, Wait: true}
		m := open(t, sandbox.Config{Budget: budget}, limitedFake())
		_, err := m.StartGroup(t.Context(), groupOf("a", "b", "c", "d"))
		require.ErrorIs(t, err, sandbox.ErrOverBudget)
		first, err := m.StartGroup(t.Context(), groupOf("a", "b"))
		require.NoError(t, err)

		ctx, cancel := context.WithCancel(t.Context())
		results := make(chan error)
		for _, ctx := range []context.Context{ctx, t.Context()} {
			go func() {
				_, err := m.StartGroup(ctx, groupOf("a", "b", "c"))
				results <- err
			}()
			synctest.Wait()
		}
		assert.Len(t, m.Find(nil), 2, "a group that waits holds nothing")
		cancel()
		require.ErrorIs(t, <-results, context.Canceled)
		require.NoError(t, first.Close())
		require.NoError(t, <-results)
		assert.Len(t, m.Find(nil), 3)
	})
}

func TestAGroupThatMakesNoSense(t *testing.T) {
	m := open(t, sandbox.Config{}, limitedFake())
	for want, change := range map[string]func(a, b *sandbox.Member){
		"wait for each other": func(a, b *sandbox.Member) { a.Needs, b.After = []string{"b"}, []string{"a"} },
		`no member "c"`:       func(a, _ *sandbox.Member) { a.Links = []egress.Link{{Name: "c"}} },
		"two members":         func(_, b *sandbox.Member) { b.Name = "a" },
		"is negative":         func(_, b *sandbox.Member) { b.Spec.Lifetime = -1 },
	} {
		spec := groupOf("a", "b")
		change(&spec.Members[0], &spec.Members[1])
		_, err := m.StartGroup(t.Context(), spec)
		require.ErrorIs(t, err, sandbox.ErrInvalid)
		assert.ErrorContains(t, err, want)
		assert.Empty(t, m.Find(nil))
	}
}

func TestACeilingBoundsLinks(t *testing.T) {
	ceiling := sandbox.Ceiling{Images: []string{"image"}, Egress: egress.Policy{
		AllowAll: true, Links: []egress.Link{{Name: "team-*", Ports: []int{5432}}},
	}}
	m := open(t, sandbox.Config{Ceiling: &ceiling}, newFake(sandbox.UserKernel, provider.Egress))
	for link, want := range map[*egress.Link]error{
		{Name: "team-db", Alias: "db", Ports: []int{5432}}: nil,
		{Name: "team-db"}:                    sandbox.ErrOverCeiling,
		{Name: "other", Ports: []int{5432}}:  sandbox.ErrOverCeiling,
		{Name: "team-*", Ports: []int{5432}}: sandbox.ErrInvalid,
		{Name: "member/db", Alias: "db"}:     sandbox.ErrInvalid,
	} {
		_, err := m.Route(t.Context(), sandbox.Spec{Image: "image", Egress: egress.Policy{Links: []egress.Link{*link}}})
		assert.ErrorIs(t, err, want, link)
	}
}

func TestAGroupsForksAreCounted(t *testing.T) {
	g, err := open(t, sandbox.Config{}, limitedFake()).StartGroup(t.Context(), groupOf("a", "b"))
	require.NoError(t, err)
	for _, n := range []int{0, 513, math.MaxInt} {
		_, err := g.Fork(t.Context(), n, sandbox.ForkOptions{})
		assert.ErrorIs(t, err, sandbox.ErrInvalid, n)
	}
}

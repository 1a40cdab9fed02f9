package core_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
)

func numbered(count int, value string) map[string]string {
	all := map[string]string{}
	for i := range count {
		all[fmt.Sprint("N", i)] = value
	}
	return all
}

func TestASpecPastALimitIsRefusedBeforeAnyWork(t *testing.T) {
	e := newFake(sandbox.Wasm)
	m := open(t, sandbox.Config{DefaultImage: "image"}, e)
	for want, spec := range map[string]sandbox.Spec{
		"N0 has more than 131071 bytes":  {Env: numbered(1, strings.Repeat("v", 128<<10-3))},
		"variables take more than 1 MiB": {Env: numbered(9, strings.Repeat("v", 120<<10))},
		"more than 4096 bytes":           {Dir: "/" + strings.Repeat("d", 4096)},
		"may have 16 mounts":             {Mounts: make([]sandbox.Mount, 17)},
		"65 binds, and the most is 64":   {Binds: make([]sandbox.Bind, 65)},
		"65 labels, and the most is 64":  {Labels: numbered(65, "")},
		"more than 1024 bytes":           {Labels: numbered(1, strings.Repeat("v", 1023))},
		"not between 0 and 1024":         {GPUs: 1025},
		"up to 64 letters":               {Name: strings.Repeat("n", 65), Persistence: sandbox.Filesystem},
	} {
		_, err := m.Create(t.Context(), spec)
		assert.ErrorIs(t, err, sandbox.ErrInvalid, want)
		assert.ErrorContains(t, err, want)
	}
	assert.Zero(t, e.probes.Load())
}

func TestACallPastALimitIsRefusedAndTheSandboxLivesOn(t *testing.T) {
	m := openHello(t, sandbox.Config{})
	ctx, hello := t.Context(), []string{"hello"}
	sb := create(t, m, sandbox.Spec{})
	for want, cmd := range map[string]sandbox.Cmd{
		"argument 1 has more than 131071 bytes": {Args: append(hello, strings.Repeat("a", 128<<10))},
		"arguments take more than 2 MiB":        {Args: slices.Repeat(hello, 100_000)},
		"label has more than 512 KiB":           {Args: hello, Label: strings.Repeat("l", 512<<10+1)},
	} {
		_, err := sb.Exec(ctx, cmd)
		assert.ErrorIs(t, err, sandbox.ErrLimit, want)
		assert.ErrorContains(t, err, want)
	}
	_, err := sb.Fork(ctx, 1<<30, sandbox.ForkOptions{})
	assert.ErrorContains(t, err, "not between 1 and 1024")
	_, err = sb.Snapshot(ctx, sandbox.SnapshotOptions{Labels: numbered(65, "")})
	assert.ErrorContains(t, err, "65 labels")
	_, err = sb.Snapshot(ctx, sandbox.SnapshotOptions{Dir: "/", Exclude: make([]string, 1025)})
	assert.ErrorIs(t, err, sandbox.ErrLimit)

	_, err = sb.Exec(ctx, sandbox.Cmd{Args: append(hello, strings.Repeat("a", 128<<10-1)),
		Env: numbered(1, strings.Repeat("v", 128<<10-4))})
	assert.NoError(t, err)
}

func TestASecretThatRotatesUnmasksNoOther(t *testing.T) {
	m := openHello(t, sandbox.Config{})
	var uses atomic.Int32
	rotating := egress.Func(func(context.Context) (string, error) {
		return fmt.Sprint("dummy-rotating-", uses.Add(1)),
			nil
	})
	sb := create(t, m, sandbox.Spec{Egress: egress.Policy{Secrets: []egress.Secret{{Name: "TOKEN",
		For: []string{"api.test"}, Source: rotating}}}})
	given := egress.Func(func(context.Context) (string, error) { return "dummy-given-value", nil })
	_, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"hello"}, Secrets: map[string]egress.Source{"KEY": given}})
	require.NoError(t, err)
	for n := range 1100 { // a new policy has its sources read again
		require.NoError(t, sb.SetEgress(t.Context(), egress.Policy{Secrets: []egress.Secret{{Name: "TOKEN",
			For: []string{"api.test"}, Source: rotating}}}), n)
		require.NoError(t, sb.Files().Mkdir(t.Context(), "/dir", 0))
	}
	require.Greater(t, uses.Load(), int32(1024))

	_, err = sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"hello", "dummy-given-value"}})
	require.NoError(t, err)
	var bundle strings.Builder
	require.NoError(t, must(m.Audit()).Export(t.Context(), sb.Info().Log, &bundle))
	assert.False(t, strings.Contains(bundle.String(), "dummy-given-value"))
}

func TestNoSecretThatACommandWasGivenIsForgotten(t *testing.T) {
	m := openHello(t, sandbox.Config{NoAudit: true})
	sb := create(t, m, sandbox.Spec{})
	valueOf := func(n int) string { return fmt.Sprintf("dummy-value-%03d", n) }
	give := func(n int) error {
		source := egress.Func(func(context.Context) (string, error) { return valueOf(n), nil })
		_, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"hello"}, Secrets: map[string]egress.Source{"KEY": source}})
		return err
	}
	for n := range 256 {
		require.NoError(t, give(n))
	}
	assert.ErrorIs(t, give(256), sandbox.ErrLimit)
	assert.NoError(t, give(255))

	require.NoError(t, sb.Files().WriteFile(t.Context(), "/leak", []byte(valueOf(0)), 0))
	_, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{})
	assert.ErrorIs(t, err, sandbox.ErrSecret)
}

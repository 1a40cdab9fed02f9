package bench

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

// claiming times a claim from a full pool, and then work.
func (e engine) claiming(claim sandbox.Claim, work func(sandbox.Sandbox)) (ours, rest func() func()) {
	ctx := e.b.Context()
	pool, err := e.manager.NewPool(ctx, sandbox.PoolConfig{Spec: e.spec, Min: 2})
	require.NoError(e.b, err)
	runtime := newBare(e.b, e.program, "true")
	var sb sandbox.Sandbox
	// Neither side is timed beside the last round's clean-up or refill.
	rest = func() func() {
		if sb != nil {
			require.NoError(e.b, sb.Close())
		}
		require.NoError(e.b, pool.Ready(ctx))
		return func() { runtime.run("run", newID()) }
	}
	return func() func() {
		require.NoError(e.b, pool.Ready(ctx))
		return func() {
			sb, err = pool.Claim(ctx, claim)
			require.NoError(e.b, err)
			work(sb)
		}
	}, rest
}

// BenchmarkClaim has a bare cold start on the other side, as has the next.
func BenchmarkClaim(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		ours, cold := e.claiming(sandbox.Claim{Env: map[string]string{"USER": "one"}}, func(sandbox.Sandbox) {})
		compareFresh(b, ours, cold)
	})
}

// BenchmarkClaimProject mounts 20,000 files, and runs a first command among them.
func BenchmarkClaimProject(b *testing.B) {
	dir := manyFiles(b, 20_000)
	onEachEngine(b, func(b *testing.B, e engine) {
		claim := sandbox.Claim{Mounts: []sandbox.Mount{{Snapshot: e.save(dir), Path: "/project"}}}
		ours, cold := e.claiming(claim, func(sb sandbox.Sandbox) { e.exec(sb, sandbox.Cmd{Args: runTrue.Args, Dir: "/project/1/99"}) })
		compareFresh(b, ours, cold)
	})
}

package bench

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

func BenchmarkCreateRunClose(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		comparedWith(e.program+" run").atMost(pick(e, 1.2, 1.1)).
			compare(b, e.cycle(runTrue), e.bareRuntime("true").coldStart())
	})
	b.Run("runc-confined", func(b *testing.B) {
		e := onRuntime(b, "runc")
		runtime := e.bareRuntime("true")
		runtime.run("run", newID()) // which makes the mount points
		runtime.edit(confine)
		comparedWith("runc run, confined").compare(b, e.cycle(runTrue), runtime.coldStart())
	})
	b.Run("wasm", func(b *testing.B) {
		e, args := onWasm(b, workModule(b)), []string{"work", "true"}
		comparedWith("wazero").atMostMore(2).compare(b, e.cycle(sandbox.Cmd{Args: args}), e.bareWazero()(args...))
	})
}

func BenchmarkExec(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		sb, runtime := e.create(), e.bareRuntime("sleep", "3600")
		id, _, remove := runtime.detach("run")
		defer remove()
		comparedWith(e.program+" exec").faster(pick(e, 15., 2)).compare(b,
			always(func() { e.exec(sb, runTrue) }), always(func() { runtime.run("exec", id, "/bin/true") }))
	})
}

// claiming takes a sandbox from a full pool, with so many files mounted, and runs a first command among them.
func (e engine) claiming(files int) benchSide {
	ctx := e.b.Context()
	claim := sandbox.Claim{Mounts: []sandbox.Mount{{Snapshot: e.save(manyFiles(e.b, files)), Path: "/project"}}}
	pool, err := e.manager.NewPool(ctx, sandbox.PoolConfig{Spec: e.spec, Min: 2})
	require.NoError(e.b, err)
	require.NoError(e.b, pool.Ready(ctx))
	var sb sandbox.Sandbox
	return func() (_, _ func()) {
		return func() {
				sb, err = pool.Claim(ctx, claim)
				require.NoError(e.b, err)
				e.exec(sb, sandbox.Cmd{Args: runTrue.Args, Dir: "/project/0/0"})
			}, func() { // so that the other side is not timed beside the refill
				e.close(sb)
				require.NoError(e.b, pool.Ready(ctx))
			}
	}
}

func BenchmarkClaimMountRun(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		comparedWith(e.program+" run").faster(4).compare(b, e.claiming(sized(20_000, 100)), e.bareRuntime("true").coldStart())
	})
}

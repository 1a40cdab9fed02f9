package bench

import (
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/sshtest"
	"github.com/sandbox/sandbox/remote"
)

// adopting has the manager adopt a sandbox in which a process holds size bytes.
func (e engine) adopting(size int) benchSide {
	ctx := e.b.Context()
	e.spec.Name, e.spec.Persistence, e.spec.Outlive = fmt.Sprint("holds", size), sandbox.Filesystem, time.Minute
	e.spec.Limits.Memory = int64(size) + 512*mebibyte
	sb := e.create()
	e.b.Cleanup(func() { sb.Close() })
	said, says := io.Pipe()
	defer said.Close()
	_, err := sb.Start(ctx, sandbox.Cmd{Args: work("hold", size), Stdout: says})
	require.NoError(e.b, err)
	copyExactly(e.b, io.Discard, said, 1)
	return func() (_, _ func()) {
		require.NoError(e.b, sb.Detach(ctx))
		return func() {
			sb, err = e.manager.Resume(ctx, e.spec.Name, sandbox.Spec{})
			require.NoError(e.b, err)
		}, func() { e.exec(sb, runTrue) }
	}
}

func BenchmarkAdopt(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		named := e
		named.spec.Persistence = sandbox.Filesystem
		comparedWith("a cold start").faster(5).compare(b, e.adopting(sized(64, 1)*mebibyte), named.starting())
	})
	b.Run("tenfold-memory", func(b *testing.B) {
		e, size := onRuntime(b, "runsc"), sized(128, 1)*mebibyte
		comparedWith("128 MiB").atMost(1.3).compare(b, e.adopting(10*size), e.adopting(size))
	})
}

func BenchmarkExecThroughOwner(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		sb := e.create()
		conn, err := e.manager.Connect(b.Context(), sb.Info().ID)
		require.NoError(b, err)
		defer conn.Close()
		comparedWith("the owner's own").atMostMore(1).compare(b,
			always(func() { e.exec(conn, runTrue) }), always(func() { e.exec(sb, runTrue) }))
	})
}

// BenchmarkRemoteExec allows a fifth of a round trip for ssh, the far side and the line's own timers.
func BenchmarkRemoteExec(b *testing.B) {
	const roundTrip = 40 * time.Millisecond
	local := onRuntime(b, "runc")
	machine := sshtest.Start(b, sshtest.Options{Bin: buildPrograms(b), RoundTrip: roundTrip})
	far := newEngine(b, "runc", remote.Providers(remote.Options{Command: machine.Command})[2])
	far.spec = local.spec
	here, there := local.create(), far.create()
	comparedWith("a local one, and 40 ms").atMost(1.2).compare(b, always(func() { far.exec(there, runTrue) }), always(func() {
		time.Sleep(roundTrip)
		local.exec(here, runTrue)
	}))
}

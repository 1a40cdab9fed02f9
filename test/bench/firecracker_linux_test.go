package bench

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func BenchmarkFirecracker(b *testing.B) {
	probed := newEngine(b, "", firecracker.New(firecracker.Options{}))
	statuses, err := probed.manager.Providers(b.Context())
	require.NoError(b, err)
	whereItBoots := func(name string, g comparison, run func(b *testing.B, g comparison, e engine)) {
		b.Run(name, func(b *testing.B) {
			if obstacle := statuses[0].Obstacle; obstacle != nil {
				g.notMeasured(b, obstacle)
			}
			e := newEngine(b, "", probed.provider)
			e.spec.Image = "dir:" + newRootfs(b)
			run(b, g, e)
		})
	}
	size := sized(256, 16) * mebibyte
	whereItBoots("CreateRunClose", comparedWith("ours on gVisor"), func(b *testing.B, g comparison, e engine) {
		g.compare(b, e.cycle(runTrue), onRuntime(b, "runsc").cycle(runTrue))
	})
	whereItBoots("Restore", comparedWith("a boot"), func(b *testing.B, g comparison, e engine) {
		g.compare(b, e.withMemorySnapshot(size).starting(), e.starting())
	})
	whereItBoots("CloneMemory", comparedWith("with no page shared"), func(b *testing.B, g comparison, e engine) {
		const clones = 4
		e = e.withMemorySnapshot(size)
		var pids []int
		for range clones {
			sb := e.create()
			e.exec(sb, runTrue)
			pids = append(pids, testenv.ProcessesOf(sb.Info().ID)...)
		}
		each := func(figure string) func() float64 { return func() float64 { return sumSmaps(figure, pids) / clones } }
		g.measure(b, "MiB", each("Pss"), each("Rss"))
	})
}

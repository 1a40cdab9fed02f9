package bench

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

type engine struct {
	b        *testing.B
	program  string
	provider provider.Provider
	manager  *sandbox.Manager
	spec     sandbox.Spec
}

func onEachEngine(b *testing.B, run func(*testing.B, engine)) {
	testenv.NeedRoot(b)
	for _, program := range []string{"runc", "runsc"} {
		p := runc.New(runc.Options{})
		if program == "runsc" {
			p = gvisor.New(gvisor.Options{Binary: testenv.Tool(b, program)})
		}
		b.Run(p.Name(), func(b *testing.B) {
			m, err := sandbox.Open(b.Context(), sandbox.Config{
				Providers: []provider.Provider{p}, StateDir: testenv.TempDir(b), CacheDir: testenv.CacheDir(b),
			})
			require.NoError(b, err)
			defer m.Close()
			run(b, engine{b, program, p, m, sandbox.Spec{Isolation: p.Isolation(), Image: "dir:" + newRootfs(b)}})
		})
	}
}

func (e engine) create() sandbox.Sandbox {
	sb, err := e.manager.Create(e.b.Context(), e.spec)
	require.NoError(e.b, err)
	return sb
}

func (e engine) exec(sb sandbox.Sandbox, cmd sandbox.Cmd) {
	result, err := sb.Exec(e.b.Context(), cmd)
	require.NoError(e.b, err)
	require.Zero(e.b, result.ExitCode)
}

var runTrue = sandbox.Cmd{Args: []string{"true"}}

// compare alternates between the two, and reports their medians and the ratio.
func compare(b *testing.B, ours, theirs func()) (oursMs, theirsMs float64) {
	return compareFresh(b, func() func() { return ours }, func() func() { return theirs })
}

// compareFresh is for work that must be set up each time.
func compareFresh(b *testing.B, ours, theirs func() (run func())) (oursMs, theirsMs float64) {
	ours()()
	theirs()()
	var times [2][]float64
	for b.Loop() {
		for i, setUp := range []func() func(){ours, theirs} {
			run := setUp()
			began := time.Now()
			run()
			times[i] = append(times[i], time.Since(began).Seconds()*1000)
		}
	}
	median := func(values []float64) float64 { return slices.Sorted(slices.Values(values))[len(values)/2] }
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(times[0]), "ours-ms")
	b.ReportMetric(median(times[1]), "bare-ms")
	b.ReportMetric(median(times[0])/median(times[1]), "ours/bare")
	return median(times[0]), median(times[1])
}

// BenchmarkCreateRunClose has the default limits on our side.
func BenchmarkCreateRunClose(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		runtime := newBare(b, e.program, "true")
		compare(b, func() {
			sb := e.create()
			e.exec(sb, runTrue)
			require.NoError(b, sb.Close())
		}, func() { runtime.run("run", newID()) })
	})
}

func BenchmarkExec(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		sb, runtime, id := e.create(), newBare(b, e.program, "sleep", "3600"), newID()
		runtime.run("run", "--detach", id)
		defer runtime.run("delete", "--force", id)
		compare(b, func() { e.exec(sb, runTrue) }, func() { runtime.run("exec", id, "/bin/true") })
	})
}

// BenchmarkStream compares this process's peak memory over the last nine tenths
// of 2 GB of output with its peak over the first tenth.
func BenchmarkStream(b *testing.B) {
	const size = 2_000_000_000
	onEachEngine(b, func(b *testing.B, e engine) {
		sb := e.create()
		b.SetBytes(size)
		var out memorySampler
		for b.Loop() {
			out = memorySampler{firstPart: size / 10}
			e.exec(sb, sandbox.Cmd{Args: []string{"dd", "if=/dev/zero", "bs=100000", fmt.Sprint("count=", size/100_000)}, Stdout: &out})
			require.Equal(b, size, out.written)
		}
		out.report(b)
	})
}

type memorySampler struct{ firstPart, written, sampled, earlyPeak, latePeak int }

func (s *memorySampler) report(b *testing.B) {
	b.ReportMetric(float64(s.latePeak)/(1<<20), "peak-MiB")
	b.ReportMetric(float64(s.latePeak)/float64(s.earlyPeak), "late/early")
}

func (s *memorySampler) Write(p []byte) (int, error) {
	if s.written += len(p); s.written-s.sampled < 4<<20 {
		return len(p), nil
	}
	s.sampled = s.written
	statm, err := os.ReadFile("/proc/self/statm")
	if err != nil {
		return 0, err
	}
	var total, resident int
	if _, err := fmt.Sscan(string(statm), &total, &resident); err != nil {
		return 0, err
	}
	peak := &s.latePeak
	if s.written <= s.firstPart {
		peak = &s.earlyPeak
	}
	*peak = max(*peak, resident*os.Getpagesize())
	return len(p), nil
}

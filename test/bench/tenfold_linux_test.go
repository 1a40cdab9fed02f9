package bench

import (
	"fmt"
	"runtime/debug"
	"runtime/metrics"
	"testing"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/snapshot"
)

// Ten times the size may cost ten times as much, or where the work does not depend on it, the same. The rest is for
// noise and caches.
const (
	linear = 13
	flat   = 1.3
)

func tenfold(b *testing.B, usual, tiny int, unit string, most float64, at func(size int) benchSide) {
	size := sized(usual, tiny)
	comparedWith(fmt.Sprint(size, " ", unit)).atMost(most).compare(b, at(10*size), at(size))
}

// withIdleSandboxes returns work for a new manager that has count idle sandboxes. The idle sandboxes of both sides
// of a comparison are on the machine at once.
func (e engine) withIdleSandboxes(count int, work func(engine) benchSide) benchSide {
	e = e.withConfig(sandbox.Config{})
	for range count {
		e.create()
	}
	return work(e)
}

// peakHeap is the most that this process holds during work, in MiB.
func peakHeap(s benchSide) func() float64 {
	return func() (most float64) {
		debug.FreeOSMemory()
		done, peak := make(chan struct{}), make(chan float64)
		go func() {
			for live := []metrics.Sample{{Name: "/gc/heap/live:bytes"}}; ; {
				metrics.Read(live)
				most = max(most, float64(live[0].Value.Uint64())/mebibyte)
				select {
				case <-done:
					peak <- most
					return
				case <-time.After(5 * time.Millisecond):
				}
			}
		}()
		s.time()
		close(done)
		return <-peak
	}
}

func (e engine) storingRandom(mebibytes int) benchSide {
	return func() (_, _ func()) {
		fresh := e.withConfig(sandbox.Config{})
		sb := fresh.create()
		e.exec(sb, sandbox.Cmd{Args: []string{"dd", "if=/dev/urandom", "of=/file", "bs=1M", fmt.Sprint("count=", mebibytes)}})
		var id snapshot.ID
		return func() { id = e.snapshot(sb, sandbox.SnapshotOptions{}) }, func() {
			e.close(sb)
			fresh.discard(id)
		}
	}
}

// BenchmarkTenfold sets each kind of work at ten times its usual size against the same at that size.
func BenchmarkTenfold(b *testing.B) {
	onRunc := func(name string, run func(*testing.B, engine)) {
		b.Run(name, func(b *testing.B) { run(b, onRuntime(b, "runc")) })
	}
	b.Run("WasmLoop", func(b *testing.B) {
		tenfold(b, 20_000_000, 100, "turns", linear, func(turns int) benchSide {
			return onWasm(b, sumModule(b, turns)).running("sum")
		})
	})
	b.Run("WasmCreateRunClose", func(b *testing.B) {
		e, cmd := onWasm(b, workModule(b)), sandbox.Cmd{Args: []string{"work", "true"}}
		tenfold(b, 16, 1, "sandboxes", flat, func(n int) benchSide {
			return e.withIdleSandboxes(n, func(e engine) benchSide { return e.cycle(cmd) })
		})
	})
	onRunc("CreateRunClose", func(b *testing.B, e engine) {
		tenfold(b, 16, 1, "sandboxes", flat, func(n int) benchSide {
			return e.withIdleSandboxes(n, func(e engine) benchSide { return e.cycle(runTrue) })
		})
	})
	onRunc("Exec", func(b *testing.B, e engine) {
		tenfold(b, 16, 1, "sandboxes", flat, func(n int) benchSide {
			return e.withIdleSandboxes(n, func(e engine) benchSide {
				sb := e.create()
				return always(func() { e.exec(sb, runTrue) })
			})
		})
	})
	onRunc("IdleMemory", func(b *testing.B, e engine) {
		n := sized(16, 1)
		comparedWith(fmt.Sprint(n, " sandboxes")).atMost(flat).measure(b, "MiB", e.idleCost(10*n), e.idleCost(n))
	})
	onRunc("ClaimMountRun", func(b *testing.B, e engine) { tenfold(b, 20_000, 100, "files", flat, e.claiming) })
	onRunc("FirstSnapshot", func(b *testing.B, e engine) {
		tenfold(b, 15_000, 100, "files", linear, func(n int) benchSide { return e.firstSnapshot(manyFiles(b, n)) })
	})
	b.Run("FirstSnapshotOfPersistentRoot", func(b *testing.B) {
		e := onRuntime(b, "runsc").persistent()
		tenfold(b, 5_000, 100, "files", linear, func(n int) benchSide { return e.firstSnapshot(manyFiles(b, n)) })
	})
	onRunc("SecondSnapshot", func(b *testing.B, e engine) {
		tenfold(b, 15_000, 100, "files", flat, func(n int) benchSide { return e.secondSnapshot(manyFiles(b, n)) })
	})
	onRunc("CopyIn", func(b *testing.B, e engine) {
		tenfold(b, 5_000, 100, "files", linear, func(n int) benchSide { return e.copyingIn(manyFiles(b, n)) })
	})
	onRunc("SnapshotHeap", func(b *testing.B, e engine) {
		n := sized(128, 1)
		comparedWith(fmt.Sprint(n, " MiB")).atMost(flat).measure(b, "MiB", peakHeap(e.storingRandom(10*n)),
			peakHeap(e.storingRandom(n)))
	})
	onRunc("BuildHeap", func(b *testing.B, e engine) {
		n := sized(50, 1)
		comparedWith(fmt.Sprint(n, " MiB")).atMost(flat).measure(b, "MiB",
			peakHeap(e.copyingContext(largeContext(b, 10*n))), peakHeap(e.copyingContext(largeContext(b, n))))
	})
	onRunc("Output", func(b *testing.B, e engine) {
		tenfold(b, 256, 1, "MiB", linear, func(n int) benchSide { return e.printing(n * mebibyte) })
	})
	onRunc("OutputHeap", func(b *testing.B, e engine) {
		n := sized(256, 1)
		comparedWith(fmt.Sprint(n, " MiB")).atMost(flat).measure(b, "MiB", peakHeap(e.printing(10*n*mebibyte)),
			peakHeap(e.printing(n*mebibyte)))
	})
	onRunc("Read", func(b *testing.B, e engine) {
		tenfold(b, 256, 1, "MiB", linear, func(n int) benchSide { return e.reading(n * mebibyte) })
	})
	b.Run("Download", func(b *testing.B) {
		mock := startCDN(b)
		onEachEngine(b, func(b *testing.B, e engine) {
			tenfold(b, 256, 1, "MiB", linear, func(n int) benchSide { return download(n*mebibyte).in(e, mock) })
		})
	})
	b.Run("Install", func(b *testing.B) {
		e := onRuntime(b, "runsc")
		tenfold(b, 200, 1, "packages", linear, func(n int) benchSide {
			return installing(b, n, e.networkedSandbox(startMirror(b, n)))
		})
	})
	onRunc("Write", func(b *testing.B, e engine) {
		tenfold(b, 256, 1, "MiB", linear, func(n int) benchSide { return always(e.writing(e.create(), n*mebibyte)) })
	})
	b.Run("Resume", func(b *testing.B) {
		tenfold(b, 256, 1, "MiB", 2, func(n int) benchSide { return onRuntime(b, "runsc").resuming(n * mebibyte) })
	})
	b.Run("Pause", func(b *testing.B) {
		tenfold(b, 256, 1, "MiB", linear, func(n int) benchSide { return onRuntime(b, "runsc").pausing(n * mebibyte) })
	})
	b.Run("Fork", func(b *testing.B) {
		tenfold(b, 64, 1, "MiB", linear, func(n int) benchSide {
			return onRuntime(b, "runsc").forking(n*mebibyte, sized(8, 1))
		})
	})
	b.Run("StoredByPause", func(b *testing.B) {
		target := comparedWith("the first pause").atMost(0.05)
		onRuntime(b, "runsc").comparePauses(target, sized(2560, 1)*mebibyte, "scatter")
	})
	onRunc("CreateWithRules", func(b *testing.B, e engine) {
		tenfold(b, 100, 1, "rules", flat, func(n int) benchSide {
			e.spec.Egress = egress.Policy{}
			for i := range n {
				e.spec.Egress.Allow = append(e.spec.Egress.Allow, fmt.Sprintf("*.host%d.test", i))
			}
			return e.cycle(runTrue)
		})
	})
	b.Run("Tunnel", func(b *testing.B) {
		source := startSource(b)
		tenfold(b, 100, 1, "rules", flat, func(n int) benchSide {
			return concurrently(b, sized(400, clients), fetching(tunnelTo(b, source, n), source, 1))
		})
	})
	b.Run("Intercept", func(b *testing.B) {
		mock := startKeyedAPI(b)
		tenfold(b, 2, 1, "secrets", linear, func(n int) benchSide {
			return concurrently(b, sized(400, clients), intercepted(b, mock, n, 256))
		})
	})
	b.Run("Upload", func(b *testing.B) {
		mock := startKeyedAPI(b)
		tenfold(b, 8, 1, "MiB each", linear, func(n int) benchSide {
			return concurrently(b, clients, intercepted(b, mock, 1, n*mebibyte))
		})
	})
	b.Run("Record", func(b *testing.B) {
		tenfold(b, 2_000, 16, "records", linear, func(n int) benchSide { return recording(b, n) })
	})
	b.Run("Verify", func(b *testing.B) {
		tenfold(b, 20_000, 10, "records", linear, func(n int) benchSide { return verifying(b, n) })
	})
	b.Run("ResumeLog", func(b *testing.B) {
		tenfold(b, 20_000, 10, "records", linear, func(n int) benchSide { return resumingLog(b, n) })
	})
}

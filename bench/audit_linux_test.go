package bench

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/provider"
)

// BenchmarkAuditedExec has the same sandbox with no log and no tracing on the other side.
func BenchmarkAuditedExec(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		unaudited := e
		var err error
		unaudited.manager, err = sandbox.Open(b.Context(), sandbox.Config{
			Providers: []provider.Provider{e.provider}, StateDir: testenv.TempDir(b), CacheDir: testenv.CacheDir(b), NoAudit: true,
		})
		require.NoError(b, err)
		defer unaudited.manager.Close()
		with, without := e.create(), unaudited.create()
		ours, bare := compare(b, func() { e.exec(with, runTrue) }, func() { e.exec(without, runTrue) })
		b.ReportMetric(ours-bare, "added-ms")
	})
}

var decision = audit.Record{Action: audit.Action{Kind: audit.Command, Args: []string{"python3", "-m", "pytest", "-q", "tests"}}, Verdict: audit.Allowed}

func outcomeOf(seq int64) audit.Record {
	return audit.Record{Action: audit.Action{Kind: audit.Done}, Of: seq, Outcome: audit.Outcome{ExitCode: new(0), Sent: 4096}}
}

// BenchmarkRecords has 64 logs each take what a sandbox gives its own: a decision, which
// waits for its signature and the disk, and then an outcome.
func BenchmarkRecords(b *testing.B) {
	const sandboxes, actions = 64, 200
	store, err := audit.Open(testenv.TempDir(b), audit.Options{})
	require.NoError(b, err)
	for round := 0; b.Loop(); round++ {
		var writers sync.WaitGroup
		for i := range sandboxes {
			writers.Go(func() {
				log, err := store.Create(fmt.Sprint(round, "-", i))
				for n := 0; n < actions && err == nil; n++ {
					var seq int64
					if seq, err = log.Append(decision); err == nil {
						_, err = log.Note(outcomeOf(seq))
					}
				}
				if assert.NoError(b, err) {
					assert.NoError(b, log.Close("closed"))
				}
			})
		}
		writers.Wait()
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(b.N*sandboxes*actions*2)/b.Elapsed().Seconds(), "records/s")
}

// BenchmarkVerify compares the live heap late in a bundle of a million records with that early in it.
func BenchmarkVerify(b *testing.B) {
	const records = 1_000_000
	dir := testenv.TempDir(b)
	store, err := audit.Open(dir, audit.Options{})
	require.NoError(b, err)
	log, err := store.Create("long")
	require.NoError(b, err)
	for range records - 1 {
		_, err = log.Note(decision)
	}
	require.NoError(b, err)
	require.NoError(b, log.Close("closed"))
	bundle, err := os.Create(filepath.Join(dir, "bundle"))
	require.NoError(b, err)
	defer bundle.Close()
	require.NoError(b, store.Export(b.Context(), "long", bundle))

	heapAt := map[int64]float64{}
	for b.Loop() {
		_, err := audit.Read(io.NewSectionReader(bundle, 0, 1<<40), audit.Trust{}, func(r audit.Record) error {
			if r.Seq == records/100 || r.Seq == records {
				var stats runtime.MemStats
				runtime.GC()
				runtime.ReadMemStats(&stats)
				heapAt[r.Seq] = float64(stats.HeapAlloc)
			}
			return nil
		})
		require.NoError(b, err)
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(float64(b.N*records)/b.Elapsed().Seconds(), "records/s")
	b.ReportMetric(heapAt[records]/heapAt[records/100], "late/early")
}

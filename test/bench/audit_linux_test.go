package bench

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func BenchmarkAuditedExec(b *testing.B) {
	onEachEngine(b, func(b *testing.B, e engine) {
		with, without := e.create(), e.withConfig(sandbox.Config{NoAudit: true}).create()
		comparedWith("no log or tracing").atMostMore(0.5).compare(b,
			always(func() { e.exec(with, runTrue) }), always(func() { e.exec(without, runTrue) }))
	})
}

var decision = audit.Record{
	Action:  audit.Action{Kind: audit.Command, Args: []string{"python3", "-m", "pytest", "-q", "tests"}},
	Verdict: audit.Allowed,
}

func newLogs(b *testing.B) *audit.Store {
	store, err := audit.Open(testenv.TempDir(b), audit.Options{})
	require.NoError(b, err)
	return store
}

// recording has several logs each take what a sandbox gives its own: a decision, which
// waits for its signature and the disk, and then an outcome.
func recording(b *testing.B, records int) benchSide {
	store, logs := newLogs(b), new(atomic.Int32)
	return concurrently(b, clients, func() error {
		log, err := handle.Value(store).Create(fmt.Sprint("log", logs.Add(1)))
		for n := 0; n < records/clients/2 && err == nil; n++ {
			var seq int64
			if seq, err = log.Append(decision); err == nil {
				_, err = log.Note(audit.Record{
					Action:  audit.Action{Kind: audit.Done},
					Of:      seq,
					Outcome: audit.Outcome{ExitCode: new(0)},
				})
			}
		}
		if err != nil {
			return err
		}
		return log.Close("closed")
	})
}

func longLog(b *testing.B, records int) *audit.Store {
	store := newLogs(b)
	log, err := handle.Value(store).Create("long")
	for n := 0; n < records && err == nil; n++ {
		_, err = log.Note(decision)
	}
	require.NoError(b, err)
	require.NoError(b, log.Close("closed"))
	return store
}

func verifying(b *testing.B, records int) benchSide {
	bundle, err := os.Create(filepath.Join(b.TempDir(), "bundle"))
	require.NoError(b, err)
	b.Cleanup(func() { bundle.Close() })
	require.NoError(b, longLog(b, records).Export(b.Context(), "long", bundle))
	return always(func() {
		_, err := audit.Read(io.NewSectionReader(bundle, 0, 1<<40), audit.Trust{}, func(audit.Record) error { return nil })
		require.NoError(b, err)
	})
}

func resumingLog(b *testing.B, records int) benchSide {
	store := longLog(b, records)
	return always(func() {
		log, err := handle.Value(store).Resume(b.Context(), "long")
		require.NoError(b, err)
		require.NoError(b, log.Close("closed"))
	})
}

package core_test

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/wasm"
)

func errorOf[T any](_ T, err error) error { return err }

// openWasm returns a manager whose sandboxes can be persistent, and have one program that does nothing.
func openWasm(t *testing.T, cfg sandbox.Config) *sandbox.Manager {
	dir := t.TempDir()
	// Its sections are a type, a function of that type, its export as _start, and its empty body.
	const module = "\x00asm\x01\x00\x00\x00" + "\x01\x04\x01\x60\x00\x00" + "\x03\x02\x01\x00" +
		"\x07\x0a\x01\x06_start\x00\x00" + "\x0a\x04\x01\x02\x00\x0b"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "empty.wasm"), []byte(module), 0o600))
	cfg.Providers, cfg.DefaultImage = []sandbox.Provider{wasm.New(wasm.Options{})}, "wasm:"+dir
	return open(t, cfg)
}

func TestAClosedManagerRefusesWork(t *testing.T) {
	ctx, cfg := t.Context(), sandbox.Config{StateDir: t.TempDir()}
	m := openWasm(t, cfg)
	spec := sandbox.Spec{Name: "a", Persistence: sandbox.Filesystem, Mounts: []sandbox.Mount{{Path: "/v", Volume: "v"}}}
	sb, err := m.Create(ctx, spec)
	require.NoError(t, err)
	require.NoError(t, m.Close())

	for method, err := range map[string]error{
		"Remove": m.Remove(ctx, "a"), "RemoveVolume": m.RemoveVolume(ctx, "v"),
		"RemoveLog": m.RemoveLog(ctx, sb.Info().Log),
		"Resume":    errorOf(m.Resume(ctx, "absent", sandbox.Spec{})), "Create": errorOf(m.Create(ctx, sandbox.Spec{})),
		"List": errorOf(m.List(ctx, nil)), "Volumes": errorOf(m.Volumes(ctx)), "Snapshots": errorOf(m.Snapshots()),
		"Collect": errorOf(m.Collect(ctx)), "NewPool": errorOf(m.NewPool(ctx, sandbox.PoolConfig{Min: 1})),
	} {
		assert.ErrorIs(t, err, sandbox.ErrClosed, method)
	}
	assert.NotEmpty(t, recordsOf(t, m, sb.Info().Log), "the last records can still be exported")
	later := openWasm(t, cfg)
	assert.NoError(t, later.Remove(ctx, "a"))
	assert.NoError(t, later.RemoveVolume(ctx, "v"))
}

func TestChangedSettingsAreRecorded(t *testing.T) {
	m := open(t, sandbox.Config{DefaultImage: "a"}, newFake(sandbox.MicroVM, provider.MemoryLimit, provider.Resize))
	sb, err := m.Create(t.Context(), sandbox.Spec{Limits: sandbox.Limits{Memory: 64 << 20}})
	require.NoError(t, err)
	require.NoError(t, sb.Resize(t.Context(), sandbox.Limits{Memory: 128 << 20}))
	require.NoError(t, sb.SetLifetime(time.Hour))
	var settings []string
	for _, r := range recordsOf(t, m, sb.Info().Log) {
		if r.Kind == audit.Setting {
			settings = slices.Concat(settings, []string{r.Op}, r.Run.Limits)
		}
	}
	assert.Equal(t, []string{"resize", "memory=134217728", "lifetime", "lifetime=1h0m0s"}, settings)
}

func TestAResumeStartsANewLogOnceItsOwnIsFull(t *testing.T) {
	ctx, m := t.Context(), openWasm(t, sandbox.Config{Audit: audit.Options{MaxTotal: 32 << 10}})
	sb, err := m.Create(ctx, sandbox.Spec{Name: "a", Persistence: sandbox.Filesystem})
	require.NoError(t, err)
	first := sb.Info().Log
	resume := func() {
		require.NoError(t, sb.Pause(ctx))
		sb, err = m.Resume(ctx, "a", sandbox.Spec{})
		require.NoError(t, err)
	}
	resume()
	require.Equal(t, first, sb.Info().Log)
	for range 20 {
		require.NoError(t, sb.Files().WriteFile(ctx, "/file", nil, 0))
	}
	resume()
	require.NotEqual(t, first, sb.Info().Log)
	parent := recordsOf(t, m, sb.Info().Log)[0].Run.Parent
	assert.Equal(t, first, parent.Log)
	assert.Len(t, recordsOf(t, m, first), int(parent.Records))
}

func TestAResumeRefusesAnotherOrigin(t *testing.T) {
	ctx, m := t.Context(), openWasm(t, sandbox.Config{})
	source, err := m.Create(ctx, sandbox.Spec{})
	require.NoError(t, err)
	origin, err := source.Snapshot(ctx, sandbox.SnapshotOptions{})
	require.NoError(t, err)
	sb, err := m.Create(ctx, sandbox.Spec{Name: "a", Persistence: sandbox.Filesystem, From: origin[:12]})
	require.NoError(t, err)
	later, err := sb.Snapshot(ctx, sandbox.SnapshotOptions{})
	require.NoError(t, err)
	for range 2 {
		require.NoError(t, sb.Pause(ctx))
		require.ErrorIs(t, errorOf(m.Resume(ctx, "a", sandbox.Spec{From: later})), sandbox.ErrInvalid)
		sb, err = m.Resume(ctx, "a", sandbox.Spec{From: origin})
		require.NoError(t, err)
	}
}

func TestASalvageLeavesOutWhatASnapshotWasRefusedFor(t *testing.T) {
	t.Setenv("DUMMY_KEY", "dummy-real-value")
	ctx, dir := t.Context(), t.TempDir()
	m := openWasm(t, sandbox.Config{StateDir: dir})
	secret := egress.Secret{Name: "KEY", For: []string{"api.test"}, Source: egress.Env("DUMMY_KEY")}
	policy := egress.Policy{Secrets: []egress.Secret{secret}}
	sb, err := m.Create(ctx, sandbox.Spec{Name: "a", Persistence: sandbox.Filesystem, Egress: policy})
	require.NoError(t, err)
	require.NoError(t, sb.Files().WriteFile(ctx, "/work", []byte("kept"), 0))
	require.NoError(t, sb.Files().WriteFile(ctx, "/leak", []byte("dummy-real-value"), 0))
	require.ErrorIs(t, errorOf(sb.Snapshot(ctx, sandbox.SnapshotOptions{})), sandbox.ErrSecret)
	noTime, cancel := context.WithCancel(ctx)
	cancel()
	require.Error(t, m.Shutdown(noTime))
	<-sb.Done()

	later := openWasm(t, sandbox.Config{StateDir: dir})
	require.Len(t, later.Recovered(), 1)
	sb, err = later.Resume(ctx, "a", sandbox.Spec{Image: sb.Info().Image})
	require.NoError(t, err)
	assert.NoError(t, errorOf(sb.Files().Stat(ctx, "/work")))
	assert.ErrorIs(t, errorOf(sb.Files().Stat(ctx, "/leak")), os.ErrNotExist)
}

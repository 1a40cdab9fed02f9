package core_test

import (
	"crypto/rand"
	"io/fs"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/wasm"
)

const (
	liveSize = 3 << 20
	rewrites = 10
	// boundedSize is the live data, the growth that makes a store due, and one save more.
	boundedSize = 2*liveSize + 8<<20
)

func idleConfig(t *testing.T) sandbox.Config {
	// A module whose _start does nothing.
	const idle = "\x00asm\x01\x00\x00\x00\x01\x04\x01\x60\x00\x00\x03\x02\x01\x00" +
		"\x07\x0a\x01\x06_start\x00\x00\x0a\x04\x01\x02\x00\x0b"
	image := filepath.Join(t.TempDir(), "idle.wasm")
	require.NoError(t, os.WriteFile(image, []byte(idle), 0o644))
	return sandbox.Config{
		Providers: []provider.Provider{wasm.New(wasm.Options{})}, StateDir: testenv.TempDir(t), DefaultImage: image,
	}
}

// rewrite checks that a volume has what it was last given, and gives it something new.
func rewrite(t *testing.T, m *sandbox.Manager, last []byte) []byte {
	sb, err := m.Create(t.Context(), sandbox.Spec{Mounts: []sandbox.Mount{{Path: "/v", Volume: "data"}}})
	require.NoError(t, err)
	had, _ := sb.Files().ReadFile(t.Context(), "/v/db")
	require.True(t, string(had) == string(last))
	next := make([]byte, liveSize)
	rand.Read(next)
	require.NoError(t, sb.Files().WriteFile(t.Context(), "/v/db", next, 0))
	require.NoError(t, sb.Close())
	return next
}

func storedBytes(cfg sandbox.Config) (total int) {
	_ = filepath.Walk(filepath.Join(cfg.StateDir, "namespaces"), func(_ string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			total += int(info.Size())
		}
		return nil
	})
	return total
}

func withManager(t *testing.T, cfg sandbox.Config, work func(*sandbox.Manager)) {
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer func() { assert.NoError(t, m.Close()) }()
	work(m)
}

func TestShortProcessesPileUpNoSaves(t *testing.T) {
	cfg := idleConfig(t)
	var last []byte
	for range rewrites {
		withManager(t, cfg, func(m *sandbox.Manager) { last = rewrite(t, m, last) })
		assert.Less(t, storedBytes(cfg), boundedSize)
	}
	assert.NoFileExists(t, filepath.Join(cfg.StateDir, "collected"), "none paid for a whole collection")
}

func TestALongProcessPilesUpNoSaves(t *testing.T) {
	cfg := idleConfig(t)
	withManager(t, cfg, func(m *sandbox.Manager) {
		tenant, err := m.In("Tenant.1")
		require.NoError(t, err)
		var last []byte
		for range rewrites {
			last = rewrite(t, tenant, last)
		}
		assert.Eventually(t, func() bool { return storedBytes(cfg) < boundedSize }, 30*time.Second, 20*time.Millisecond)
		rewrite(t, tenant, last)
	})
}

func TestAShortProcessCollectsOnceTheIntervalHasPassed(t *testing.T) {
	cfg := idleConfig(t)
	cfg.Snapshots.Retention = time.Nanosecond
	count := func() (n int) {
		withManager(t, cfg, func(m *sandbox.Manager) {
			store, err := m.Snapshots()
			require.NoError(t, err)
			list, err := store.List(t.Context())
			require.NoError(t, err)
			n = len(list)
		})
		return n
	}
	withManager(t, cfg, func(m *sandbox.Manager) {
		store, err := m.Snapshots()
		require.NoError(t, err)
		_, err = store.Save(t.Context(), t.TempDir(), snapshot.SaveOptions{})
		require.NoError(t, err)
	})
	longAgo := time.Now().Add(-2 * time.Hour)
	require.NoError(t, os.Chtimes(filepath.Join(cfg.StateDir, "format"), longAgo, longAgo))

	cfg.CollectInterval = -1
	assert.Equal(t, []int{1, 1}, []int{count(), count()})
	cfg.CollectInterval = 0
	assert.Equal(t, []int{1, 0}, []int{count(), count()})
}

func TestAProgramWithTheDefaultsExpiresNothingThatAnotherIsSetToKeep(t *testing.T) {
	plain := idleConfig(t)
	service := plain
	service.Snapshots.Retention = 365 * 24 * time.Hour
	withManager(t, service, func(m *sandbox.Manager) {
		store, err := m.Snapshots()
		require.NoError(t, err)
		_, err = store.Save(t.Context(), t.TempDir(), snapshot.SaveOptions{})
		require.NoError(t, err)
	})
	manifests, err := filepath.Glob(filepath.Join(plain.StateDir, "namespaces", "*", "manifests", "*.json"))
	require.NoError(t, err)
	longAgo := time.Now().Add(-100 * 24 * time.Hour)
	for _, path := range []string{manifests[0], filepath.Join(plain.StateDir, "format")} {
		require.NoError(t, os.Chtimes(path, longAgo, longAgo))
	}
	keepsLogs := plain
	keepsLogs.Audit.MaxTotal = -1
	for _, other := range []sandbox.Config{plain, keepsLogs} {
		withManager(t, other, func(*sandbox.Manager) {})
		assert.FileExists(t, manifests[0])
	}

	require.NoError(t, os.Remove(filepath.Join(plain.StateDir, "retention")))
	withManager(t, plain, func(*sandbox.Manager) {})
	assert.NoFileExists(t, manifests[0])
}

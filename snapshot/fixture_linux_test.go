package snapshot_test

import (
	"crypto/sha256"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A store fails the test when a call does.
type store struct {
	*testing.T
	*snapshot.Store
	dir string
}

func newStore(t *testing.T, opts snapshot.Options) store {
	return openStore(t, testenv.TempDir(t), opts)
}

func openStore(t *testing.T, dir string, opts snapshot.Options) store {
	s, err := snapshot.Open(dir, opts)
	require.NoError(t, err)
	return store{t, s, dir}
}

func (s store) save(dir string) snapshot.ID {
	s.Helper()
	id, err := s.Save(s.Context(), dir, snapshot.SaveOptions{})
	require.NoError(s, err)
	return id
}

func (s store) extract(id snapshot.ID) (string, error) {
	dir := filepath.Join(testenv.TempDir(s), "out")
	return dir, s.Extract(s.Context(), id, dir)
}

func (s store) requireHolds(id snapshot.ID, want map[string]string) {
	s.Helper()
	dir, err := s.extract(id)
	require.NoError(s, err)
	require.Equal(s, want, describe(s.T, dir))
}

func (s store) collect() snapshot.Collected {
	s.Helper()
	collected, err := s.Collect(s.Context())
	require.NoError(s, err)
	return collected
}

func (s store) packs() []string {
	paths, _ := filepath.Glob(filepath.Join(s.dir, "packs", "*.*"))
	return paths
}

func (s store) size() (total int64) {
	for _, path := range s.packs() {
		info, err := os.Stat(path)
		require.NoError(s, err)
		total += info.Size()
	}
	return total
}

func noise(seed byte, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(data)
	return data
}

func treeOf(t *testing.T, files map[string][]byte) string {
	dir := t.TempDir()
	for name, data := range files {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o644))
	}
	return dir
}

func describe(t *testing.T, dir string) map[string]string {
	all, firstNames := map[string]string{}, map[uint64]string{}
	require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		require.NoError(t, err)
		name, stat := path[len(dir):], info.Sys().(*syscall.Stat_t)
		if firstNames[stat.Ino] == "" {
			firstNames[stat.Ino] = name
		}
		var contents []byte
		holes := int64(0)
		if info.Mode().IsRegular() {
			contents, err = os.ReadFile(path)
			holes = (info.Size() - stat.Blocks*512) >> 20
		}
		target, _ := os.Readlink(path)
		note := make([]byte, 64)
		size, _ := unix.Lgetxattr(path, "user.note", note)
		all[name] = fmt.Sprintf("%v %d:%d %v %x %q %q %d %q %d", info.Mode(), stat.Uid, stat.Gid, stat.Mtim,
			sha256.Sum256(contents),
			target, note[:max(size, 0)], stat.Rdev, firstNames[stat.Ino], max(holes, 0))
		return err
	}))
	return all
}

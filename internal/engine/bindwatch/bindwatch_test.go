//go:build linux

package bindwatch

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// A listener runs a watch until the test ends or stop is called.
type listener struct {
	t    *testing.T
	dir  string
	stop func()

	mu    sync.Mutex
	heard []string
}

func listen(t *testing.T, dir string) *listener {
	ctx, cancel := context.WithCancel(t.Context())
	var running sync.WaitGroup
	l := &listener{t: t, dir: dir, stop: func() { cancel(); running.Wait() }}
	running.Go(func() {
		assert.NoError(t, Run(ctx, dir, func(names []string) {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.heard = append(l.heard, names...)
		}))
	})
	t.Cleanup(l.stop)
	return l
}

func (l *listener) hasHeard(name string) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Contains(l.heard, name)
}

// writeUntilHeard writes again and again, since a directory's watch may not be there yet.
func (l *listener) writeUntilHeard(name string) {
	require.Eventually(l.t, func() bool {
		return os.WriteFile(filepath.Join(l.dir, name), nil, 0o644) == nil && l.hasHeard(name)
	}, time.Minute, 5*time.Millisecond, name)
}

func TestAWatchFollowsDirectoriesAndStaysInside(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	require.NoError(t, os.Symlink(outside, filepath.Join(dir, "link")))
	first, second := listen(t, dir), listen(t, dir)
	require.NoError(t, os.MkdirAll(filepath.Join(dir, "a", "b"), 0o755))
	first.writeUntilHeard("a/b/file")
	first.stop()

	require.NoError(t, os.Rename(filepath.Join(dir, "a"), filepath.Join(dir, "c")))
	second.writeUntilHeard("c/b/file")
	require.NoError(t, os.Rename(filepath.Join(dir, "c"), filepath.Join(outside, "c")))
	second.writeUntilHeard("after")
	require.NoError(t, os.WriteFile(filepath.Join(outside, "c", "b", "private"), nil, 0o644))
	require.NoError(t, os.WriteFile(filepath.Join(outside, "private"), nil, 0o644))
	second.writeUntilHeard("last")
	assert.False(t, second.hasHeard("c/b/private") || second.hasHeard("link/private"))

	second.stop()
	assert.Nil(t, shared.inotify)
}

package state

import (
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOpenMakesTheDirectoryPrivate(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "state")
	require.NoError(t, os.Mkdir(dir, 0o755))
	var all sync.WaitGroup
	for range 8 {
		all.Go(func() {
			_, err := Open(dir, "")
			assert.NoError(t, err)
		})
	}
	all.Wait()
	if info, err := os.Stat(dir); assert.NoError(t, err) && runtime.GOOS != "windows" {
		assert.EqualValues(t, 0o700, info.Mode().Perm())
	}
}

func TestOpenLeavesAnotherDirectoryAlone(t *testing.T) {
	for name, want := range map[string]string{"notes.txt": "already holds other files", formatFile: "this release reads"} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte("sandbox state 99"), 0o644))
		_, err := Open(dir, "")
		assert.ErrorContains(t, err, want)
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		assert.Len(t, entries, 1)
	}
}

func TestOnlyAnAbandonedLeaseIsTakenOver(t *testing.T) {
	d, err := Open(t.TempDir(), "")
	require.NoError(t, err)
	held, err := d.Acquire(Record{Provider: "held"})
	require.NoError(t, err)
	dropped, err := d.Acquire(Record{Provider: "dropped"})
	require.NoError(t, err)
	dropped.Abandon()

	var found []Record
	for lease, err := range d.Abandoned() {
		require.NoError(t, err)
		found = append(found, lease.Record)
		require.NoError(t, lease.Remove())
	}
	assert.Equal(t, []Record{dropped.Record}, found)
	assert.NoDirExists(t, dropped.Dirs.Work)
	assert.DirExists(t, held.Dirs.Work)
	require.NoError(t, held.Remove())
}

func TestWhatALaterReleaseLeftIsNotTakenOver(t *testing.T) {
	for file, text := range map[string]string{
		"record.json":  `{"version": 3, "provider": {}}`,
		"../../format": "sandbox state 2",
	} {
		d, err := Open(t.TempDir(), "")
		require.NoError(t, err)
		later, err := d.Acquire(Record{})
		require.NoError(t, err)
		require.NoError(t, os.WriteFile(filepath.Join(later.dir, file), []byte(text), 0o600))
		later.Abandon()

		var refusals []error
		for _, err := range d.Abandoned() {
			refusals = append(refusals, err)
		}
		require.Len(t, refusals, 1)
		assert.ErrorIs(t, refusals[0], errors.ErrUnsupported)
		assert.DirExists(t, later.Dirs.Work)
	}
}

func TestAReclaimerNeverTakesANewLease(t *testing.T) {
	d, err := Open(t.TempDir(), "")
	require.NoError(t, err)
	var all sync.WaitGroup
	for range 4 {
		all.Go(func() {
			for range 100 {
				mine, err := d.Acquire(Record{Provider: "live"})
				if !assert.NoError(t, err) {
					return
				}
				for lease, err := range d.Abandoned() {
					assert.NoError(t, err)
					assert.Empty(t, lease.Record)
					assert.NoError(t, lease.Remove())
				}
				assert.DirExists(t, mine.Dirs.Work)
				assert.NoError(t, mine.Remove())
			}
		})
	}
	all.Wait()
}

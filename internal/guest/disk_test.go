//go:build linux

package guest

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// A steppedDisk announces each Sync on began, and returns what it then receives from results.
type steppedDisk struct {
	Disk
	began   chan struct{}
	results chan error
}

func newSteppedDisk() steppedDisk {
	return steppedDisk{began: make(chan struct{}), results: make(chan error)}
}

func (d steppedDisk) Sync() error {
	d.began <- struct{}{}
	return <-d.results
}

func TestAFlushDoesNotShareASyncThatHasBegun(t *testing.T) {
	disk := newSteppedDisk()
	f := &flusher{Disk: disk}
	first := make(chan error)
	go func() { first <- f.Flush(t.Context()) }()
	<-disk.began

	// These two give up at once, but have asked for one more Sync between them.
	cancelled, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorIs(t, f.Flush(cancelled), context.Canceled)
	next := f.next
	require.ErrorIs(t, f.Flush(cancelled), context.Canceled)
	require.Same(t, next, f.next)

	disk.results <- nil
	assert.NoError(t, <-first)
	<-disk.began
	disk.results <- unix.EIO
	<-next.done
	assert.ErrorIs(t, next.err, unix.EIO)
}

func TestOnlyASuccessfulChangeIsFlushedAndOnlyIfWanted(t *testing.T) {
	disk := newSteppedDisk()
	f := &flusher{Disk: disk}
	go func() {
		<-disk.began
		disk.results <- unix.EIO
	}()
	assert.NoError(t, f.flushAfter(t.Context(), nil))
	f.SetFlushing(true)
	assert.ErrorIs(t, f.flushAfter(t.Context(), unix.ENOENT), unix.ENOENT)
	assert.ErrorIs(t, f.flushAfter(t.Context(), nil), unix.EIO)
}

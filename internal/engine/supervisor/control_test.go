//go:build linux

package supervisor

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// connect has s serve requests inside the test's process, and returns the owner's end.
func connect(t *testing.T, s *supervisor) *Process {
	ours, theirs, err := socketPair()
	require.NoError(t, err)
	var serving sync.WaitGroup
	serving.Go(func() { s.serve(int(theirs.Fd())) })
	t.Cleanup(func() {
		ours.Close()
		serving.Wait() // serve must return once the owner has gone
		theirs.Close()
	})
	return &Process{control: ours}
}

// connectWithHelpers is connect for a supervisor that can run helpers.
func connectWithHelpers(t *testing.T) *Process {
	s := newSupervisor(Plan{})
	keepReaping(t, s)
	return connect(t, s)
}

func TestAHelpersOutputAndFailureReachTheOwner(t *testing.T) {
	p := connectWithHelpers(t)
	var output []byte
	read := func(r io.Reader) (err error) {
		output, err = io.ReadAll(r)
		return err
	}
	require.NoError(t, p.Run(t.Context(), []string{"/bin/sh", "-c", "echo out; echo err >&2"}, read))
	assert.Equal(t, "out\n", string(output))

	err := p.Run(t.Context(), []string{"/bin/sh", "-c", "echo one >&2; echo two >&2; exit 4"}, nil)
	assert.EqualError(t, err, "sh exited with status 4: one; two")
	assert.ErrorContains(t, p.Run(t.Context(), []string{t.TempDir() + "/absent"}, nil), "start absent")
}

func TestTheReplyExplainsOutputThatIsCutShort(t *testing.T) {
	p := connectWithHelpers(t)
	cutShort := func(io.Reader) error { return io.ErrUnexpectedEOF }
	assert.ErrorContains(t, p.Run(t.Context(), []string{"/bin/sh", "-c", "exit 4"}, cutShort), "status 4")
	assert.ErrorIs(t, p.Run(t.Context(), []string{"/bin/sh", "-c", ":"}, cutShort), io.ErrUnexpectedEOF)
}

func TestCancellingARequestKillsItsHelper(t *testing.T) {
	p := connectWithHelpers(t)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	var pid int
	err := p.Run(ctx, []string{"/bin/sh", "-c", "echo $$; exec /bin/sleep 600"}, func(r io.Reader) error {
		defer cancel()
		_, err := fmt.Fscanln(r, &pid)
		return err
	})
	require.ErrorIs(t, err, context.Canceled)
	require.NoError(t, p.Sync(t.Context()), "this request waits for the one before it")
	require.Positive(t, pid)
	assert.ErrorIs(t, unix.Kill(pid, 0), unix.ESRCH)
}

func TestARefusedRequestLeavesTheSupervisorServing(t *testing.T) {
	t.Chdir(t.TempDir())
	p := connect(t, newSupervisor(Plan{RuntimeKeepsRoot: true}))
	assert.ErrorContains(t, p.call(t.Context(), request{}, nil), "unknown request")
	err := p.Changes(t.Context(), map[int]provider.TreeWriter{0: new(recordedTree)})
	assert.ErrorContains(t, err, "does not have the root's changes")
	assert.NoError(t, p.Sync(t.Context()))
}

func TestDiskUsageDoesNotWaitForAnotherRequest(t *testing.T) {
	s := newSupervisor(Plan{})
	s.requestMu.Lock()
	defer s.requestMu.Unlock()
	_, err := connect(t, s).DiskUsage(t.Context())
	assert.ErrorContains(t, err, "does not measure")
}

func TestARequestToASupervisorThatHasGoneFails(t *testing.T) {
	ours, theirs, err := socketPair()
	require.NoError(t, err)
	defer ours.Close()
	theirs.Close()
	assert.ErrorIs(t, (&Process{control: ours}).Sync(t.Context()), provider.ErrDead)
}

// A recordedTree is a [provider.TreeWriter] that keeps the paths of its entries, and all their data together.
type recordedTree struct {
	paths []string
	data  []byte
}

func (r *recordedTree) Entry(e provider.Entry) error {
	r.paths = append(r.paths, e.Path)
	return nil
}

func (r *recordedTree) Data(p []byte) error {
	r.data = append(r.data, p...)
	return nil
}

func (r *recordedTree) Hole(size int64) error { return r.Data(make([]byte, size)) }

func TestEachLayerGetsOnlyItsOwnChanges(t *testing.T) {
	t.Chdir(t.TempDir())
	for path, text := range map[string]string{
		"root/file": "root ", "root/tmp/.sandbox": "marker ", "root-usr/program": "usr", "mount1/note": "mount",
	} {
		path = filepath.Join(changesDir, path)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(text), 0o644))
	}
	s := newSupervisor(Plan{OnlyChanges: true, HostDirs: []HostDir{{Path: "/usr"}, {Path: "/lib"}}})
	require.NoError(t, s.remountOverlays())
	var root, mounted, unwritten recordedTree
	layers := map[int]provider.TreeWriter{0: &root, 1: &mounted, 2: &unwritten}
	require.NoError(t, connect(t, s).Changes(t.Context(), layers))
	assert.Subset(t, root.paths, []string{"file", "usr/program"})
	assert.Equal(t, "root usr", string(root.data))
	assert.Contains(t, mounted.paths, "note")
	assert.Equal(t, "mount", string(mounted.data))
	assert.Zero(t, unwritten)
}

func TestAFailedSyncIsReportedAndRecordedForASalvage(t *testing.T) {
	s := newSupervisor(Plan{Work: t.TempDir()})
	closed, err := os.Open(t.TempDir())
	require.NoError(t, err)
	closed.Close() // so that a sync through it fails
	s.disk.Store(&mountedDisk{root: closed})
	require.False(t, s.isMarkedFailed())
	assert.EqualError(t, connect(t, s).Sync(t.Context()), errDiskFailed.Error())
	assert.True(t, s.isMarkedFailed())
}

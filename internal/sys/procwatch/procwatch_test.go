//go:build linux

package procwatch

import (
	"fmt"
	"io"
	"os/exec"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A shell runs what it is sent, under a watcher.
type shell struct {
	*Watcher
	cmd   *exec.Cmd
	input io.WriteCloser

	mu   sync.Mutex
	seen []provider.Sighting
}

func startShell(t *testing.T, joinFeed func(*Watcher) *feed) *shell {
	s := &shell{cmd: exec.CommandContext(t.Context(), "sh")}
	var err error
	s.input, err = s.cmd.StdinPipe()
	require.NoError(t, err)
	output, err := s.cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, s.cmd.Start())
	fmt.Fprintln(s.input, "echo") // so that its own start is over
	_, err = output.Read(make([]byte, 1))
	require.NoError(t, err)
	s.Watcher, err = watch(s.cmd.Process.Pid, func(sighting provider.Sighting) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.seen = append(s.seen, sighting)
	}, joinFeed)
	require.NoError(t, err)
	return s
}

func (s *shell) finish(t *testing.T) {
	s.input.Close()
	require.NoError(t, s.cmd.Wait())
	s.Close()
}

func TestEachWatcherGetsItsOwnTreesEvents(t *testing.T) {
	a, b := startShell(t, joinFeed), startShell(t, joinFeed)
	if a.IsSampling() {
		defer a.finish(t)
		defer b.finish(t)
		testenv.Skip(t, "the kernel's process events cannot be had here")
	}
	// So many processes cause a sweep.
	fmt.Fprintf(a.input, "i=0; while [ $i -lt %d ]; do (/bin/true; :); i=$((i+1)); done\n", minSweep)

	fmt.Fprintln(b.input, "/bin/true; /bin/true")
	b.finish(t)
	a.finish(t)
	assert.Len(t, a.seen, minSweep)
	assert.Len(t, b.seen, 2)
	assert.Nil(t, shared.feed)
}

func TestSamplingFindsWhatLasts(t *testing.T) {
	s := startShell(t, func(*Watcher) *feed { return nil })
	require.True(t, s.IsSampling())
	fmt.Fprintln(s.input, "cd /; cat - /dev/null; :")
	isCat := func(sighting provider.Sighting) bool {
		return slices.Equal(sighting.Args, []string{"cat", "-", "/dev/null"})
	}
	require.Eventually(t, func() bool {
		s.mu.Lock()
		defer s.mu.Unlock()
		return slices.ContainsFunc(s.seen, isCat)
	}, time.Minute, time.Millisecond)
	time.Sleep(2 * sampleInterval)
	s.finish(t)
	cats := slices.DeleteFunc(s.seen, func(sighting provider.Sighting) bool { return !isCat(sighting) })
	require.Len(t, cats, 1)
	assert.Equal(t, []any{"/", s.cmd.Process.Pid}, []any{cats[0].Dir, cats[0].Parent})
}

func TestAProcessOfAnotherNamespaceShowsNothing(t *testing.T) {
	s := startShell(t, joinFeed)
	defer s.finish(t)
	assert.NotEmpty(t, s.describe(s.root).Args)
	assert.Zero(t, (&Watcher{namespace: "pid:[1]"}).describe(s.root))
}

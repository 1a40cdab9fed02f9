package providertest

import (
	"fmt"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

// ballast is how many random bytes the guests of these cases hold.
const ballast = 48 << 20

// pausedWithBallast returns a manager that has paused the sandbox "heavy", and the checksum of that one's ballast.
func (e *env) pausedWithBallast(stateDir string) (_ *sandbox.Manager, sum string) {
	m := e.openWith(e.T, sandbox.Config{StateDir: stateDir})
	limits := e.smallLimits()
	limits.Memory *= 2
	b := e.createIn(m, sandbox.Spec{Name: "heavy", Persistence: sandbox.Memory, Limits: limits})
	b.write("/tmp/kept", "a file")
	b.startAndAwait(guest("ballast", fmt.Sprint("127.0.0.1:", tallyPort), fmt.Sprint(ballast)))
	sum, err := b.askBallast()
	require.NoError(e, err)
	require.NoError(e, b.Pause(e.ctx))
	return m, sum
}

// askBallast has the guest read all of its ballast, and returns the checksum.
func (b testSandbox) askBallast() (sum string, _ error) {
	conn, err := b.Dial(b.ctx, tallyPort)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	_, err = fmt.Fscanln(conn, &sum)
	return sum, err
}

// packsOf returns the size of each pack in a state directory, by its path.
func (e *env) packsOf(stateDir string) map[string]int64 {
	paths, err := filepath.Glob(filepath.Join(stateDir, "namespaces/*/packs/*.pack"))
	require.NoError(e, err)
	sizes := map[string]int64{}
	for _, path := range paths {
		if info, err := os.Stat(path); err == nil { // a collection may have merged it
			sizes[path] = info.Size()
		}
	}
	return sizes
}

// laterPause checks that a pause does not store again the memory that the last one has, and does not depend on that one.
func laterPause(e *env) {
	stateDir := testenv.TempDir(e)
	m, want := e.pausedWithBallast(stateDir)
	before := e.packsOf(stateDir)
	require.NoError(e, e.resume(m, "heavy", sandbox.Spec{}).Pause(e.ctx))
	var added int64
	for path, size := range e.packsOf(stateDir) {
		added += size - before[path]
	}
	assert.Less(e, added, int64(ballast/2))

	store, err := m.Snapshots()
	require.NoError(e, err)
	_, err = store.Collect(e.ctx)
	require.NoError(e, err)
	got, err := e.resume(m, "heavy", sandbox.Spec{}).askBallast()
	require.NoError(e, err)
	assert.Equal(e, want, got)
}

// damagedMemory checks that a guest never reads memory that was damaged in the store.
func damagedMemory(e *env) {
	stateDir := testenv.TempDir(e)
	m, _ := e.pausedWithBallast(stateDir)
	for path, size := range e.packsOf(stateDir) {
		if size > ballast/4 {
			e.invertByte(path, size/2)
		}
	}
	sb, err := m.Resume(e.ctx, "heavy", e.withDefaults(sandbox.Spec{}))
	if err == nil { // an engine that loads pages on demand finds the damage later
		_, readErr := e.wrap(sb).askBallast()
		require.Error(e, readErr)
		<-sb.Done()
		err = sb.Err()
	}
	require.ErrorIs(e, err, snapshot.ErrCorrupt)
	assert.ErrorContains(e, err, "FilesOnly")
	assert.Equal(e, "a file", e.resume(m, "heavy", sandbox.Spec{FilesOnly: true}).read("/tmp/kept"))
}

func (e *env) invertByte(path string, offset int64) {
	data, err := os.ReadFile(path)
	require.NoError(e, err)
	data[offset] ^= 0xff
	require.NoError(e, os.WriteFile(path, data, 0o600))
}

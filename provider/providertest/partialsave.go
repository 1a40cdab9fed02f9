package providertest

import (
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
)

// makeTooDeep nests more directories in dir than a snapshot may hold. It returns the path of a file among them that
// is shallow enough to be saved.
func (b testSandbox) makeTooDeep(dir string) (shallowFile string) {
	b.Helper()
	// Three chains are made apart and then joined, since an engine may bound the depth of one path.
	chain := strings.Repeat("/d", 87)
	for _, top := range []string{"/d", "/second", "/third"} {
		require.NoError(b, b.files.Mkdir(b.ctx, dir+top+chain, 0o755))
	}
	shallowFile = dir + "/d" + chain + "/file"
	b.write(shallowFile, "deep")
	require.NoError(b, b.files.Rename(b.ctx, dir+"/third", dir+"/second"+chain+"/d"))
	require.NoError(b, b.files.Rename(b.ctx, dir+"/second", dir+"/d"+chain+"/d"))
	return shallowFile
}

// tooDeepPath checks that a save leaves out only a path that is too deep, and reports the loss.
func tooDeepPath(e *env) {
	m := e.openWith(e.T, sandbox.Config{StateDir: testenv.TempDir(e), VolumeInterval: 300 * time.Millisecond})
	spec := sandbox.Spec{
		Name:        "deep",
		Persistence: sandbox.Filesystem,
		Mounts:      []sandbox.Mount{{Path: "/v", Volume: "deep"}},
	}
	sb, err := m.Create(e.ctx, e.withDefaults(spec))
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	b.write("/v/z", "after the fault")
	inVolume := b.makeTooDeep("/v")
	e.eventually("a periodic save names the path", func() bool { return len(b.Info().Losses) == 1 })
	assert.Contains(e, b.Info().Losses[0], `volume "deep" left out "/v/d/d/`)
	_, err = b.Snapshot(e.ctx, sandbox.SnapshotOptions{Dir: "/v"})
	assert.ErrorIs(e, err, sandbox.ErrLimit, "a snapshot is whole or refused")

	b.write("/w/monday", "")
	inRoot := b.makeTooDeep("/tmp")
	err = b.Pause(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrNotSaved)
	assert.ErrorIs(e, err, sandbox.ErrLimit)
	assert.ErrorContains(e, err, "/tmp/d/d/")
	require.ErrorIs(e, b.Err(), sandbox.ErrClosed)

	sb, err = m.Resume(e.ctx, "deep", sandbox.Spec{})
	require.NoError(e, err)
	b = testSandbox{sb, e, sb.Files()}
	assert.Len(e, b.Info().Losses, 2)
	b.write("/w/tuesday", "")
	b.makeTooDeep("/again")
	assert.ErrorContains(e, b.Close(), "/again/d/d/")

	b = e.resume(m, "deep", sandbox.Spec{})
	require.Len(e, b.Info().Losses, 1, "the last user was told of the others")
	assert.Equal(e, []string{"monday", "tuesday"}, b.listNames("/w"))
	assert.Equal(e, []string{"after the fault", "deep", "deep"},
		[]string{b.read("/v/z"), b.read(inVolume), b.read(inRoot)})
	remains, err := m.Unsaved(e.ctx)
	require.NoError(e, err)
	assert.Empty(e, remains, "nothing more could be had from them")
}

// tooLargeFile checks that a save leaves out only a file that is too large, and that CopyUnsaved can still get the
// file.
func tooLargeFile(e *env) {
	source := e.createDefault()
	source.write("/seed/file", "seed")
	mounts := []sandbox.Mount{{Path: "/v", Volume: "seeded", Snapshot: source.snapshotDir("/seed")}}
	tight := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, Snapshots: snapshot.Options{MaxSize: mebibyte}})
	sb, err := tight.Create(e.ctx, e.withDefaults(sandbox.Spec{
		Name:        "faulty",
		Persistence: sandbox.Filesystem,
		Mounts:      mounts,
	}))
	require.NoError(e, err)
	b := testSandbox{sb, e, sb.Files()}
	b.output(guest("append", "/v/file", " and more"))
	b.output(guest("fill", "/large", "2"))
	b.write("/small", "kept")
	assert.ErrorIs(e, b.Pause(e.ctx), sandbox.ErrLimit)
	b.output(guest("echo"))
	err = b.Close()
	assert.ErrorIs(e, err, sandbox.ErrNotSaved)
	assert.ErrorIs(e, err, sandbox.ErrLimit)
	assert.ErrorContains(e, err, `"/large"`)

	b = e.resume(e.manager, "faulty", sandbox.Spec{Mounts: mounts})
	assert.Equal(e, []string{"seed and more", "kept"}, []string{b.read("/v/file"), b.read("/small")})
	assert.NotContains(e, b.listNames("/"), "large")
	require.NoError(e, b.Close())

	// The checkout that the volume lay on is no longer any save's, and the engine may need it.
	_, err = e.manager.Collect(e.ctx)
	require.NoError(e, err)
	remains, err := e.manager.Unsaved(e.ctx)
	require.NoError(e, err)
	require.Len(e, remains, 1)
	dir := filepath.Join(testenv.TempDir(e), "copy")
	require.NoError(e, e.manager.CopyUnsaved(e.ctx, remains[0].ID, dir))
	large, err := os.ReadFile(filepath.Join(dir, "large"))
	require.NoError(e, err)
	assert.Len(e, large, 2*mebibyte)
	inVolume, err := os.ReadFile(filepath.Join(dir, "v", "file"))
	require.NoError(e, err)
	assert.Equal(e, "seed and more", string(inVolume))

	require.NoError(e, e.manager.Remove(e.ctx, "faulty"))
	assert.NoDirExists(e, remains[0].Dir)
}

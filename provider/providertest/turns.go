package providertest

import (
	"context"
	"os"
	"path/filepath"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/workspace"
)

// turnCases are about a workspace that is used again and again.
var turnCases = withPersistence(provider.Filesystem,
	newCase("ItTakesInTheCheckoutsNewerState", workspaceUpdates),
	newCase("OneSetUpServesManyTasks", workspaceTasks),
)

func (e *env) writeOnHost(dir, name, text string) {
	e.Helper()
	require.NoError(e, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
}

func (b testSandbox) changedPaths() (paths []string) {
	for _, f := range b.changes().Files() {
		paths = append(paths, f.Path)
	}
	return paths
}

func (b testSandbox) assertHolds(want map[string]string) {
	b.Helper()
	for name, text := range want {
		got, err := b.files.ReadFile(b.ctx, name)
		assert.NoError(b, err)
		assert.Equal(b, text, string(got), name)
	}
}

// workspaceUpdates checks that edits pass both ways turn after turn, through a pause, and that a conflict loses neither
// side.
func workspaceUpdates(e *env) {
	dir := e.checkout(map[string]string{".gitignore": "deps\n", "host": "1", "guest": "1", "both": "1", "gone": "1"})
	b := e.inWorkspace(dir, sandbox.Spec{Name: "turns", Persistence: sandbox.Directory})
	b.write("deps/library", "installed")
	b.write("guest", "2")
	require.NoError(e, b.changes().Apply(e.ctx, workspace.Review{}))
	assert.Empty(e, b.changedPaths(), "they count from the apply")

	b.write("guest", "3")
	b.write("both", "the guest's")
	require.NoError(e, b.Pause(e.ctx))
	e.writeOnHost(dir, "host", "2")
	e.writeOnHost(dir, "both", "the host's")
	require.NoError(e, os.Remove(filepath.Join(dir, "gone")))
	b = e.resume(e.manager, "turns", sandbox.Spec{})
	_, err := b.MountWorkspace(e.ctx, dir, workspace.Options{})
	require.ErrorIs(e, err, sandbox.ErrExists, "it would overwrite the guest's work")
	updated, err := b.UpdateWorkspace(e.ctx)
	require.NoError(e, err)
	assert.Equal(e, []string{"both"}, updated.Conflicts())

	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(e.manager, "turns", sandbox.Spec{})
	b.assertHolds(map[string]string{"deps/library": "installed", "host": "2", "guest": "3", "both": "the guest's"})
	assert.Equal(e, []string{"both", "guest"}, b.changedPaths())
	require.ErrorIs(e, b.changes().Apply(e.ctx, workspace.Review{}), workspace.ErrConflict)
	require.NoError(e, b.changes().Apply(e.ctx, workspace.Review{Skip: []string{"both"}}))
	assert.Equal(e, map[string]string{".gitignore": "deps\n", "host": "2", "guest": "3", "both": "the host's"},
		e.contentsOf(dir, false))
	require.NoError(e, b.Close())
	assert.NoError(e, e.manager.Remove(e.ctx, "turns"))
}

// workspaceTasks checks that a snapshot and a pool each give a task its own checkout, with the set-up there and in no
// patch.
func workspaceTasks(e *env) {
	first := e.checkout(map[string]string{".gitignore": "deps\n", "main": "1", "lock": "1", "old": "1"})
	setUp := func(ctx context.Context, sb sandbox.Sandbox) error {
		if _, err := sb.MountWorkspace(ctx, first, workspace.Options{}); err != nil {
			return err
		}
		for _, name := range []string{"deps/library", "made/stamp", "lock", "later"} {
			if err := sb.Files().WriteFile(ctx, name, []byte("set up"), 0); err != nil {
				return err
			}
		}
		return nil
	}
	prepared := e.create(sandbox.Spec{Dir: sandbox.WorkspaceDir, Persistence: sandbox.Filesystem})
	require.NoError(e, setUp(e.ctx, prepared))
	fromSnapshot := e.create(sandbox.Spec{Dir: sandbox.WorkspaceDir, From: prepared.snapshot(sandbox.SnapshotOptions{})})
	pool := e.pool(e.manager, sandbox.PoolConfig{Spec: sandbox.Spec{Dir: sandbox.WorkspaceDir}, WarmUp: setUp, Min: 1})

	for _, b := range []testSandbox{fromSnapshot, e.claim(pool, sandbox.Claim{})} {
		next := e.checkout(map[string]string{".gitignore": "deps\n", "main": "2", "lock": "1", "later": "2"})
		copied, err := b.MountWorkspace(e.ctx, next, workspace.Options{})
		require.NoError(e, err)
		assert.Empty(e, copied.Conflicts())
		b.assertHolds(map[string]string{
			"deps/library": "set up", "made/stamp": "set up", "main": "2", "lock": "1", "later": "2",
		})
		assert.Empty(e, b.changedPaths())
		b.write("main", "3")
		b.write("made/new", "work")
		assert.Equal(e, []string{"made/new", "main"}, b.changedPaths())
		_, err = b.MountWorkspace(e.ctx, next, workspace.Options{})
		require.ErrorIs(e, err, sandbox.ErrExists)
		work := sandbox.Mount{Path: sandbox.WorkspaceDir, Snapshot: b.changes().Snapshot()}
		_, err = e.create(sandbox.Spec{Mounts: []sandbox.Mount{work}}).MountWorkspace(e.ctx, next, workspace.Options{})
		require.ErrorIs(e, err, sandbox.ErrExists, "what its caller mounts is work, and no set-up")
		require.NoError(e, b.changes().Apply(e.ctx, workspace.Review{}))
		assert.Equal(e, "3", e.contentsOf(next, false)["main"])
	}
}

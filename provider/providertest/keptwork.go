package providertest

import (
	"bytes"
	"fmt"
	"strconv"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// The cases in this file are in the group Workspace. They check that a workspace's changes can be had, however its
// sandbox ends.

// editedPatch is the part of a patch that shows the change of createEdited.
const editedPatch = "-one\n+two\n"

// createEdited creates a sandbox without a name, whose workspace has the change in editedPatch.
func (e *env) createEdited(m *sandbox.Manager, spec sandbox.Spec) testSandbox {
	spec.Dir = sandbox.WorkspaceDir
	spec.Limits = e.smallLimits()
	b := e.createIn(m, spec)
	dir := e.checkout(map[string]string{"file": "one\n", ".gitignore": "*.log\ncache/\n"})
	_, err := b.MountWorkspace(e.ctx, dir, workspace.Options{})
	require.NoError(e, err)
	b.write("file", "two\n")
	return b
}

// keptNames lists the names under which m has kept the work of unnamed sandboxes.
func (e *env) keptNames(m *sandbox.Manager) (names []string) {
	kept, err := m.List(e.ctx, map[string]string{sandbox.KeptLabel: "true"})
	require.NoError(e, err)
	for _, l := range kept {
		names = append(names, l.Name)
	}
	return names
}

// savedPatch returns the patch of the workspace that is saved under name.
func (e *env) savedPatch(m *sandbox.Manager, name string) string {
	changes, err := m.Changes(e.ctx, name)
	require.NoError(e, err)
	var patch bytes.Buffer
	require.NoError(e, changes.WritePatch(e.ctx, &patch, workspace.Review{}))
	return patch.String()
}

// workspaceAtEachEnd checks that a workspace is kept when its sandbox expires or passes its audit quota, and at
// Close only on request.
func workspaceAtEachEnd(e *env) {
	m := e.openWith(e.T, sandbox.Config{StateDir: testenv.TempDir(e), Audit: audit.Options{Quota: 16 << 10}})
	b := e.createEdited(m, sandbox.Spec{})
	assert.Equal(e, sandbox.Ephemeral, b.Info().Persistence)
	require.NoError(e, b.Close())
	assert.Empty(e, e.keptNames(m), "a sandbox that is closed keeps nothing")

	for ending, end := range map[string]func(testSandbox){
		"lifetime": func(b testSandbox) { require.NoError(e, b.SetLifetime(time.Nanosecond)) },
		"quota": func(b testSandbox) {
			for b.Err() == nil {
				_, _ = b.Exec(e.ctx, guest("echo", string(bytes.Repeat([]byte("x"), 3000)))) // until it is refused
			}
		},
	} {
		b = e.createEdited(m, sandbox.Spec{})
		end(b)
		e.eventually("it ends", func() bool { return b.Err() != nil })
		assert.Contains(e, b.patch(workspace.Review{}), editedPatch, ending)
		name := b.Info().Name
		assert.Equal(e, []string{name}, e.keptNames(m), ending)
		_, records := e.readLog(m, b.Info().Log)
		assert.Contains(e, decisionsIn(records), "allowed patch patch modified file mode 0644", ending)
		require.NoError(e, m.Remove(e.ctx, name))
	}

	b = e.createEdited(m, sandbox.Spec{})
	require.NoError(e, b.Keep(e.ctx, sandbox.KeepOptions{AtClose: true}))
	require.NoError(e, b.Close())
	assert.Contains(e, e.savedPatch(m, b.Info().Name), editedPatch)
	b = e.resume(m, b.Info().Name, sandbox.Spec{})
	assert.Equal(e, "two\n", b.read("file"))
	require.NoError(e, b.Close())
	assert.Empty(e, e.keptNames(m), "a name that has been resumed is an ordinary one")
}

// killEngine kills the sandbox with Config.Kill if that is set, and otherwise kills each of the sandbox's processes
// on the host.
func (b testSandbox) killEngine() {
	processes := testenv.ProcessesOf(b.Info().ID)
	if b.Kill != nil {
		b.Kill(b.T, b.Info().ID)
	} else {
		for _, pid := range processes {
			testenv.Kill(pid)
		}
	}
	<-b.Done()
}

// workspaceOutlivesEngine checks that a workspace's changes survive a killed engine, and that Restart continues from
// them.
func workspaceOutlivesEngine(e *env) {
	m := e.open(e.T, testenv.TempDir(e))
	b := e.createEdited(m, sandbox.Spec{})
	b.killEngine()
	assert.Contains(e, b.patch(workspace.Review{}), editedPatch)
	next, err := b.Restart(e.ctx)
	require.NoError(e, err)
	assert.Equal(e, "two\n", e.wrap(next).read("file"))
	assert.Contains(e, fmt.Sprint(next.Info().Losses), "only its mounts")

	b = e.createEdited(m, sandbox.Spec{KeepFiles: true})
	b.write("/elsewhere", "first")
	for _, round := range []string{"first", "second"} {
		assert.Equal(e, round, b.read("/elsewhere"))
		b.write("/elsewhere", "second")
		b.killEngine()
		assert.Contains(e, b.patch(workspace.Review{}), editedPatch)
		next, err := b.Restart(e.ctx)
		require.NoError(e, err)
		b = e.wrap(next)
		assert.Equal(e, sandbox.Ephemeral, b.Info().Persistence)
		assert.Empty(e, b.Info().Losses)
		assert.Empty(e, e.keptNames(m))
	}
	assert.Contains(e, b.patch(workspace.Review{}), editedPatch)
	_, err = b.Restart(e.ctx)
	assert.ErrorIs(e, err, sandbox.ErrInvalid, "it is running")
}

// secretBesideChanges checks that a secret in an ignored file does not block a patch, and that a changed file with a
// secret is withheld.
func secretBesideChanges(e *env) {
	b := e.createEdited(e.manager, sandbox.Spec{})
	b.output(withPassword(guest("echo")))
	for _, name := range []string{"debug.log", "cache/deep/token", ".git/config", "/tmp/outside"} {
		b.write(name, "dummy-password")
	}
	assert.Contains(e, b.patch(workspace.Review{}), editedPatch)

	b.write("notes", "dummy-password")
	changes, err := b.Changes(e.ctx)
	require.ErrorIs(e, err, sandbox.ErrSecret)
	var patch bytes.Buffer
	require.ErrorIs(e, changes.WritePatch(e.ctx, &patch, workspace.Review{}), workspace.ErrWithheld)
	require.NoError(e, changes.WritePatch(e.ctx, &patch, workspace.Review{Skip: []string{"notes"}}))
	assert.Contains(e, patch.String(), editedPatch)
	found, err := e.store().Scan(e.ctx, changes.Snapshot(), map[string]string{"PASSWORD": "dummy-password"})
	require.NoError(e, err)
	assert.Empty(e, found)
}

// changesAreBounded checks that only the latest snapshots of Changes are kept, with those that are pinned or
// mounted.
func changesAreBounded(e *env) {
	m := e.open(e.T, testenv.TempDir(e))
	store, err := m.Snapshots()
	require.NoError(e, err)
	b := e.createEdited(m, sandbox.Spec{})
	var ids []snapshot.ID
	for i := range 9 {
		b.write("count", strconv.Itoa(i))
		ids = append(ids, b.changes().Snapshot())
		switch i {
		case 0:
			require.NoError(e, store.Pin(e.ctx, ids[i]))
		case 1:
			require.NoError(e, b.Mount(e.ctx, sandbox.Mount{Path: "/earlier", Snapshot: ids[i]}))
		}
	}
	var left []int
	for i, id := range ids {
		if _, err := store.Get(e.ctx, id); err == nil {
			left = append(left, i)
		}
	}
	assert.Equal(e, []int{0, 1, 5, 6, 7, 8}, left)
}

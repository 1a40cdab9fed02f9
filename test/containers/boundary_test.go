//go:build sandbox_containers && linux

package containers

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

const mountSomething = "busybox mount -t tmpfs tmpfs /mnt"

// onlyOnRequest checks that a sandbox which does not ask gets no power.
func onlyOnRequest(t *testing.T, w *world) {
	plain := w.spec
	plain.Require = nil
	g := w.create(t, plain)
	code, output := g.try(mountSomething)
	assert.NotZero(t, code)
	assert.Contains(t, output, "permission denied")
	assert.NotContains(t, g.run("env; ls -a /dev"), "sandbox-containers")
	w.create(t, w.spec).run(mountSomething)
}

// memory checks that an engine refuses to save memory that it could not resume whole, and that saved memory does not
// bring its power to a sandbox which has not asked.
func memory(t *testing.T, w *world) {
	id, err := w.create(t, w.spec).Snapshot(t.Context(), sandbox.SnapshotOptions{Memory: true})
	spec := w.spec
	if w.persistence < sandbox.Memory {
		require.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "bridges")
		spec.Name = "memory"
		spec.Persistence = sandbox.Memory
		_, err = w.Create(t.Context(), spec)
		assert.ErrorIs(t, err, sandbox.ErrNoProvider)
		return
	}
	require.NoError(t, err)
	spec.From = id
	spec.Require = nil
	_, err = w.Create(t.Context(), spec)
	require.ErrorIs(t, err, sandbox.ErrIncompatible)
	assert.ErrorContains(t, err, "running containers")
}

// devicesAreNotSaved checks that a guest which can make devices gets none into a snapshot, which the host unpacks.
func devicesAreNotSaved(t *testing.T, w *world) {
	g := w.create(t, w.spec)
	g.run("mkdir /made; touch /made/file; mknod /made/device c 1 3")
	spec := w.spec
	var err error
	spec.From, err = g.Snapshot(t.Context(), sandbox.SnapshotOptions{})
	require.NoError(t, err)
	assert.Equal(t, "file", w.create(t, spec).run("ls /made"))
}

// binds checks that the host still guards its directories from a guest that can mount and make devices.
func binds(t *testing.T, w *world) {
	readOnly, writable := testenv.TempDir(t), testenv.TempDir(t)
	require.NoError(t, os.WriteFile(filepath.Join(readOnly, "file"), []byte("before"), 0o666))
	spec := w.spec
	spec.Binds = []sandbox.Bind{{Host: readOnly, Guest: "/ro"}, {Host: writable, Guest: "/rw", Writable: true}}
	g := w.create(t, spec)
	g.run(`set +e
		mount() { busybox mount "$@"; }
		mount -o remount,bind,rw /ro; mount -o remount,rw /ro
		echo after >/ro/file; touch /ro/new; chmod 600 /ro/file
		mount -o remount,bind,suid,dev /rw
		mknod /rw/device c 1 3; mknod /rw/whiteout c 0 0
		touch /rw/program; chmod 6755 /rw/program
		true`)

	contents, err := os.ReadFile(filepath.Join(readOnly, "file"))
	require.NoError(t, err)
	assert.Equal(t, "before", string(contents))
	assert.NoFileExists(t, filepath.Join(readOnly, "new"))
	entries, err := os.ReadDir(writable)
	require.NoError(t, err)
	require.Len(t, entries, 1)
	info, err := entries[0].Info()
	require.NoError(t, err)
	assert.Equal(t, "program", info.Name())
	assert.Zero(t, info.Mode()&(fs.ModeSetuid|fs.ModeSetgid))
}

package providertest

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

var bindCases = []testCase{
	newCase("ReadOnly", readOnlyBind, provider.Binds),
	newCase("Writable", writableBind, provider.Binds),
	newCase("ALinkDoesNotLeadOut", confinedBind, provider.Binds),
	newCase("NothingIsLeftBehind", bindIsLeftClean, provider.Binds),
	newCase("NoPrivilegedFileIsMade", noPrivilegedFiles, provider.Binds),
	newCase("TheUserOwnsIt", bindOwner, provider.Binds, provider.Users),
}

// hostDir returns a host directory with one file, and a canary: a file beside the directory that no guest may reach.
func (e *env) hostDir() (dir, canary string) {
	top := e.TempDir()
	dir = filepath.Join(top, "root")
	canary = filepath.Join(top, "canary")
	require.NoError(e, os.Mkdir(dir, 0o700))
	require.NoError(e, os.WriteFile(filepath.Join(dir, "file"), []byte("host"), 0o600))
	require.NoError(e, os.WriteFile(canary, []byte("alive"), 0o666))
	return dir, canary
}

// withBind creates a sandbox whose working directory is a bind of dir.
func (e *env) withBind(dir string, writable bool) testSandbox {
	return e.create(sandbox.Spec{
		Dir:   "/mnt/work",
		Binds: []sandbox.Bind{{Host: dir, Guest: "/mnt/work", Writable: writable}},
	})
}

// readOnlyBind checks that nothing changes a read-only bind.
func readOnlyBind(e *env) {
	dir, _ := e.hostDir()
	before := e.describeTree(dir)
	b := e.withBind(dir, false)
	assert.Equal(e, "host", b.output(guest("cat", "file")))
	assert.Contains(e, b.stderrOfFailure(guest("write", "file", "x")), "read-only")
	assert.Contains(e, b.stderrOfFailure(guest("write", "new", "x")), "read-only")
	b.stderrOfFailure(guest("remove", "file"))
	b.stderrOfFailure(guest("link", "file", "/tmp/alias"))
	assert.ErrorIs(e, b.files.WriteFile(e.ctx, "file", nil, 0), syscall.EROFS)
	assert.ErrorIs(e, b.files.Chmod(e.ctx, "file", 0o777), syscall.EROFS)
	assert.Equal(e, before, e.describeTree(dir))
}

// writableBind checks that the guest and the host see each other's writes.
func writableBind(e *env) {
	dir, _ := e.hostDir()
	b := e.withBind(dir, true)
	b.output(guest("write", "file", "guest"))
	b.write("sub/new", "api")
	assert.Equal(e, "guest", readText(e, filepath.Join(dir, "file")))
	assert.Equal(e, "api", readText(e, filepath.Join(dir, "sub", "new")))

	require.NoError(e, os.WriteFile(filepath.Join(dir, "file"), []byte("host again"), 0o600))
	assert.Equal(e, "host again", b.output(guest("cat", "file")))
}

// confinedBind checks that a symbolic link in a bind does not lead to the host's other files.
func confinedBind(e *env) {
	dir, canary := e.hostDir()
	b := e.withBind(dir, true)
	for _, target := range []string{"../canary", canary, "../../../../../../.." + canary} {
		b.output(guest("symlink", target, "l"))
		assert.NotContains(e, string(b.run(guest("cat", "l")).Stdout), "alive")
		data, _ := b.files.ReadFile(e.ctx, "l")
		assert.NotContains(e, string(data), "alive")
		b.run(guest("write", "l", "dead")) // in the guest's own tree, this may succeed
		_ = b.files.WriteFile(e.ctx, "l", []byte("dead"), 0)
		require.NoError(e, b.files.Remove(e.ctx, "l"))
	}
	assert.Equal(e, "alive", readText(e, canary))

	b.output(guest("symlink", "file", "inside"))
	assert.Equal(e, "host", b.output(guest("cat", "inside")))
}

// bindIsLeftClean checks that a sandbox adds no files of its own to a bind.
func bindIsLeftClean(e *env) {
	dir, _ := e.hostDir()
	before := e.describeTree(dir)
	b := e.withBind(dir, true)
	b.output(guest("echo"))
	assert.Equal(e, before, e.describeTree(dir))
	require.NoError(e, b.Close())
	assert.Equal(e, before, e.describeTree(dir))
}

// noPrivilegedFiles checks that a guest cannot put a setuid file, a capability or a device in a bind.
func noPrivilegedFiles(e *env) {
	dir, _ := e.hostDir()
	b := e.withBind(dir, true)
	assert.Error(e, b.files.Chmod(e.ctx, "file", fs.ModeSetuid|0o755))
	assert.Error(e, b.files.WriteFile(e.ctx, "written", nil, fs.ModeSetgid|0o755))
	if e.caps.Has(provider.Subprocesses) {
		b.output(guest("privilege"))
	}
	require.NoError(e, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
		require.NoError(e, err)
		assert.Zero(e, info.Mode()&(fs.ModeSetuid|fs.ModeSetgid|fs.ModeDevice), "%s is %v", path, info.Mode())
		assert.False(e, hasCapabilities(path), path)
		return nil
	}))
}

// bindOwner checks that a new file in a bind belongs to the owner of the host directory.
func bindOwner(e *env) {
	dir, _ := e.hostDir()
	spec := sandbox.Spec{Binds: []sandbox.Bind{{Host: dir, Guest: "/work", Writable: true}}}
	if os.Geteuid() == 0 { // only root can show a directory as another user's
		spec.User = "app"
		require.NoError(e, os.Chown(dir, 4242, 4242))
	}
	e.create(spec).output(guest("write", "/work/new", "x"))
	owner := func(path string) [2]int {
		info, err := os.Stat(path)
		require.NoError(e, err)
		uid, gid := fileops.Owner(info)
		return [2]int{uid, gid}
	}
	assert.Equal(e, owner(dir), owner(filepath.Join(dir, "new")))
}

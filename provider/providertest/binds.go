package providertest

import (
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var bindCases = []testCase{
	newCase("ReadOnly", readOnlyBind, provider.Binds),
	newCase("Writable", writableBind, provider.Binds),
	newCase("ALinkDoesNotLeadOut", confinedBind, provider.Binds),
	newCase("NothingIsLeftBehind", bindIsLeftClean, provider.Binds),
	newCase("NoPrivilegedFileIsMade", noPrivilegedFiles, provider.Binds),
	newCase("TheUserOwnsIt", bindOwner, provider.Binds, provider.Users),
	newCase("SetuidModesWorkBesideIt", modesBesideBind, provider.Binds, provider.Subprocesses),
	newCase("OnlyAnOwnerSetsThem", modesNeedOwner, provider.Binds, provider.Users),
	newCase("ASingleFile", fileBind, provider.Binds, provider.Subprocesses),
	newCase("TheHostsSocketsAreOutOfReach", hiddenSockets, provider.Binds, provider.Subprocesses),
	newCase("UnlessTheyAreAskedFor", boundSockets, provider.BindSockets),
	newCase("WatchersHearTheHost", watchedBind, provider.BindEvents),
	newCase("AMovedOneChangesNoOtherFile", movedBind, provider.BindEvents),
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
		b.output(guest("symlink", "/mnt/work/file", "/link"))
		for _, way := range chmodWays {
			b.run(guest("chmod", "6755", "/link", way))
			b.run(guest("chmod", "2755", "/mnt/work", way))
		}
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
	if os.Geteuid() == 0 {
		require.NoError(e, os.Chown(dir, 4242, 4242))
	}
	b := e.create(sandbox.Spec{User: "app", Binds: []sandbox.Bind{{Host: dir, Guest: "/work", Writable: true}}})
	b.output(guest("write", "/work/new", "x"))
	b.output(shell("cd /work && mkdir -m 700 sub && ln -s ../new sub/link && echo y >>sub/link && chmod 600 new"))
	for _, path := range []string{"/work", "/work/new", "/work/sub", "/work/sub/link"} {
		assert.EqualValues(e, appID, b.lstat(path).UID, path)
	}
	owner := func(path string) [2]int {
		info, err := os.Stat(path)
		require.NoError(e, err)
		uid, gid := fileops.Owner(info)
		return [2]int{uid, gid}
	}
	assert.Equal(e, owner(dir), owner(filepath.Join(dir, "new")))
}

// chmodWays are the ways in which the suite's program can name a file to change its mode.
var chmodWays = []string{"path", "descriptor", "proc"}

// modesBesideBind checks that a writable bind leaves the rest of the guest as it is, as package managers need.
func modesBesideBind(e *env) {
	dir, _ := e.hostDir()
	for _, keepFiles := range []bool{false, e.caps.Persistence >= provider.Filesystem} {
		b := e.create(sandbox.Spec{
			Dir: "/srv", KeepFiles: keepFiles, Binds: []sandbox.Bind{{Host: dir, Guest: "/mnt/work", Writable: true}},
		})
		for _, way := range chmodWays {
			b.write(way, "")
			b.output(guest("chmod", "4750", way, way))
			assert.Equal(e, fs.ModeSetuid|0o750, b.lstat(way).Mode, way)
		}
		b.output(shell("chmod 2775 /srv"))
		assert.Equal(e, fs.ModeDir|fs.ModeSetgid|0o775, b.lstat("/srv").Mode)
		require.NoError(e, b.files.Chmod(e.ctx, "path", fs.ModeSetgid|0o755))
		assert.Contains(e, b.stderrOfFailure(guest("chmod", "4755", "absent", "path")), "no such file")
	}
}

// modesNeedOwner checks that the guard of a writable bind gives no user of the guest more rights than before.
func modesNeedOwner(e *env) {
	dir, _ := e.hostDir()
	b := e.withBind(dir, true)
	b.output(shell("cd /tmp; touch roots own; guest mkdir closed; touch closed/own; chmod 700 closed"))
	for _, name := range []string{"/tmp/own", "/tmp/closed/own"} {
		require.NoError(e, b.files.Chown(e.ctx, name, appID, appID))
	}
	for name, isAllowed := range map[string]bool{"own": true, "roots": false, "closed/own": false} {
		cmd := guest("chmod", "4755", name, "path")
		cmd.User, cmd.Dir = "app", "/tmp"
		assert.Equal(e, isAllowed, b.run(cmd).ExitCode == 0, name)
		assert.Equal(e, isAllowed, b.lstat("/tmp/"+name).Mode&fs.ModeSetuid != 0, name)
	}
}

// fileBind checks binds of single files, which show nothing beside them.
func fileBind(e *env) {
	dir, canary := e.hostDir()
	host := filepath.Join(dir, "file")
	b := e.create(sandbox.Spec{Binds: []sandbox.Bind{
		{Host: host, Guest: "/srv/new/settings", Writable: true}, {Host: canary, Guest: "/etc/group"},
	}})
	assert.Equal(e, []string{"settings"}, b.listNames("/srv/new"))
	assert.Equal(e, "alive", b.read("/etc/group"))
	assert.Contains(e, b.stderrOfFailure(guest("write", "/etc/group", "x")), "read-only")
	b.output(guest("write", "/srv/new/settings", "guest"))
	assert.Equal(e, "guest", readText(e, host))
	b.run(guest("chmod", "4755", "/srv/new/settings", "path"))
	info, err := os.Stat(host)
	require.NoError(e, err)
	assert.Equal(e, fs.FileMode(0o600), info.Mode())
}

// hostSocket returns a new directory in which a mock listens on the socket "sub/s".
func (e *env) hostSocket() (dir string) {
	dir = testenv.TempDir(e)
	require.NoError(e, os.Mkdir(filepath.Join(dir, "sub"), 0o755))
	listener, err := net.Listen("unix", filepath.Join(dir, "sub", "s"))
	require.NoError(e, err)
	e.Cleanup(func() { listener.Close() })
	if os.Geteuid() == 0 { // a guest can pass through such a directory, and not list it
		require.NoError(e, os.Chown(filepath.Join(dir, "sub"), 4242, 4242))
		require.NoError(e, os.Chmod(filepath.Join(dir, "sub"), 0o711))
	}
	return dir
}

// hiddenSockets checks that a bind leads to no socket of the host, and that the guest's own still work.
func hiddenSockets(e *env) {
	dir := e.hostSocket()
	root, err := os.OpenRoot(dir)
	require.NoError(e, err)
	defer root.Close()
	require.NoError(e, root.MkdirAll(strings.Repeat(strings.Repeat("d", 250)+"/", 20), 0o755), "longer than PATH_MAX")
	for _, writable := range []bool{false, true} {
		b := e.create(sandbox.Spec{
			Dir: "/mnt", Binds: []sandbox.Bind{{Host: dir, Guest: "/mnt", Writable: writable}},
			AllowNewPrivileges: !writable && e.caps.Has(provider.NewPrivileges), // under which Landlock does not help
		})
		b.stderrOfFailure(guest("connect", "sub/s"))
		b.run(guest("link", "sub/s", "alias"))
		b.stderrOfFailure(guest("connect", "alias"))
		b.startAndAwait(guest("serve-unix", "/tmp/own"))
		b.output(guest("connect", "/tmp/own"))
		b.output(shell("touch /tmp/moved && guest rename /tmp/moved /etc/moved"))
	}
}

// boundSockets checks [sandbox.Bind.Sockets], for a directory and for one socket.
func boundSockets(e *env) {
	dir := e.hostSocket()
	socket := filepath.Join(dir, "sub", "s")
	assert.ErrorIs(e, e.tryCreate(sandbox.Spec{Binds: []sandbox.Bind{{Host: socket, Guest: "/s"}}}), sandbox.ErrInvalid)
	b := e.create(sandbox.Spec{Binds: []sandbox.Bind{
		{Host: dir, Guest: "/asked", Sockets: true}, {Host: e.hostSocket(), Guest: "/other"},
		{Host: filepath.Join(e.hostSocket(), "sub", "s"), Guest: "/single", Sockets: true},
	}})
	b.output(guest("connect", "/asked/sub/s"))
	b.output(guest("connect", "/single"))
	b.stderrOfFailure(guest("connect", "/other/sub/s"))
}

// watchedBind checks that a watcher in the guest hears of the host's changes, as hot reloading needs.
func watchedBind(e *env) {
	for _, writable := range []bool{false, true} {
		dir, _ := e.hostDir()
		b := e.withBind(dir, writable)
		require.NoError(e, os.MkdirAll(filepath.Join(dir, "new", "deep"), 0o755))
		_, out := b.startAndAwait(guest("notice", ".", "new/deep"))
		for _, name := range []string{"file", "new/deep/created"} {
			b.eventually("the guest hears of "+name, func() bool {
				require.NoError(e, os.WriteFile(filepath.Join(dir, name), []byte("edited"), 0o600))
				return strings.Contains(out.String(), filepath.Base(name))
			})
			info, err := os.Stat(filepath.Join(dir, name))
			require.NoError(e, err)
			assert.Equal(e, fs.FileMode(0o600), info.Mode())
		}
		assert.Equal(e, writable, b.run(guest("write", "file", "x")).ExitCode == 0)
	}
}

// movedBind checks that news of the host's changes does not act on whatever the guest has put at a bind's path.
func movedBind(e *env) {
	moved, _ := e.hostDir()
	other, _ := e.hostDir()
	b := e.create(sandbox.Spec{Binds: []sandbox.Bind{{Host: moved, Guest: "/a/moved"}, {Host: other, Guest: "/other"}}})
	b.write("/file", "guest")
	before := b.lstat("/file").Mode
	b.run(shell("guest rename /a /b && guest mkdir /a && guest symlink / /a/moved"))
	_, out := b.startAndAwait(guest("notice", "/other"))
	b.eventually("the guest has heard of several edits", func() bool {
		for _, dir := range []string{moved, other} {
			require.NoError(e, os.WriteFile(filepath.Join(dir, "file"), nil, 0o600))
		}
		return strings.Count(out.String(), "file") > 5
	})
	assert.Equal(e, before, b.lstat("/file").Mode)
}

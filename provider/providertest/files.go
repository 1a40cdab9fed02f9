package providertest

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var fileCases = []testCase{
	newCase("ContentsSurviveTheRoundTrip", roundTrip),
	newCase("ACancelledWriteKeepsTheOldFile", cancelledWrite),
	newCase("NamesAreBytes", oddNames),
	newCase("Operations", operations),
	newCase("Links", links),
	newCase("ErrorsSayWhy", fileErrors),
	newCase("AFifoIsRefused", fifo, provider.Subprocesses),
	newCase("Watch", watch),
	newCase("Attributes", fileAttributes, provider.ExtendedAttributes),
	newCase("Chown", chown, provider.Users),
	newCase("TheViewIsAFileSystem", view),
	newCase("PermissionsAreTheUsers", permissions, provider.Users),
}

// roundTrip checks that files of several sizes are written and read back unchanged.
func roundTrip(e *env) {
	b := e.createDefault()
	for _, size := range []int{0, 20_000, 4<<20 + 1, e.scaled(16<<20, 5<<30)} {
		sent := sha256.New()
		received := sha256.New()
		content := io.TeeReader(io.LimitReader(rand.NewChaCha8([32]byte{}), int64(size)), sent)
		require.NoError(e, b.files.Write(e.ctx, "/data", content, 0))
		assert.EqualValues(e, size, b.lstat("/data").Size)
		assert.Equal(e, fmt.Sprintf("%x", sent.Sum(nil)), b.output(guest("hash", "/data")))

		r, err := b.files.Open(e.ctx, "/data")
		require.NoError(e, err)
		_, err = io.Copy(received, r)
		require.NoError(e, err)
		require.NoError(e, r.Close())
		assert.Equal(e, sent.Sum(nil), received.Sum(nil))
	}
}

// cancelledWrite checks that a cancelled write leaves the old file, and no temporary file.
func cancelledWrite(e *env) {
	b := e.createDefault()
	b.write("/d/file", "old")
	ctx, cancel := context.WithCancel(e.ctx)
	sent := 0
	err := b.files.Write(ctx, "/d/file", readerFunc(func(p []byte) (int, error) {
		sent += len(p)
		if sent > 2<<20 {
			cancel()
		}
		return len(p), nil
	}), 0)
	require.ErrorIs(e, err, context.Canceled)
	assert.Equal(e, "old", b.read("/d/file"))
	b.eventually("the draft is gone", func() bool { return len(b.listNames("/d")) == 1 })
}

// oddNames checks that a file name may hold any bytes.
func oddNames(e *env) {
	b := e.createDefault()
	names := []string{" space ", "-flag", "back\\slash", "caf\xe9", "new\nline", strings.Repeat("n", 255), "日本語"}
	for _, name := range names {
		b.write("/odd/"+name, name)
		assert.Equal(e, name, b.read("/odd/"+name))
	}
	assert.ElementsMatch(e, names, b.listNames("/odd"))
}

// operations checks Mkdir, Chmod, Rename, Remove and RemoveAll.
func operations(e *env) {
	b := e.createDefault()
	require.NoError(e, b.files.Mkdir(e.ctx, "/a/b/c", 0o770))
	require.NoError(e, b.files.Mkdir(e.ctx, "/a/b/c", 0o700), "it exists already")
	assert.Equal(e, fs.ModeDir|0o770, b.lstat("/a/b/c").Mode)

	require.NoError(e, b.files.WriteFile(e.ctx, "/a/file", []byte("one"), 0o750))
	b.write("/a/file", "three")
	info := b.lstat("/a/file")
	assert.Equal(e, sandbox.FileInfo{Name: "file", Size: 5, Mode: 0o750, ModTime: info.ModTime}, info)
	require.NoError(e, b.files.Chmod(e.ctx, "/a/file", 0o604))
	assert.Equal(e, fs.FileMode(0o604), b.lstat("/a/file").Mode)

	require.NoError(e, b.files.Rename(e.ctx, "/a/file", "/a/b/moved"))
	b.output(guest("rename", "/a/b", "/a/z"))
	assert.Equal(e, []string{"c", "moved"}, b.listNames("/a/z"))
	assert.Equal(e, "c\nmoved", b.output(guest("ls", "/a/z")))

	assert.ErrorIs(e, b.files.Remove(e.ctx, "/a/z"), syscall.ENOTEMPTY)
	require.NoError(e, b.files.Remove(e.ctx, "/a/z/c"))
	require.NoError(e, b.files.RemoveAll(e.ctx, "/a"))
	require.NoError(e, b.files.RemoveAll(e.ctx, "/a"))
	assert.NotContains(e, b.listNames("/"), "a")
	assert.Error(e, b.files.RemoveAll(e.ctx, "/"))
}

// links checks which operations follow symbolic links, and that hard links share a file.
func links(e *env) {
	b := e.createDefault()
	b.write("/real/file", "old")
	for name, target := range map[string]string{
		"/l/absolute": "/real/file",
		"/l/relative": "../real/file",
		"/l/above":    "../../../real/file",
	} {
		require.NoError(e, b.files.Mkdir(e.ctx, "/l", 0))
		require.NoError(e, b.files.Symlink(e.ctx, target, name))
		assert.Equal(e, target, b.lstat(name).LinkTarget)
		b.write(name, name)
		assert.Equal(e, name, b.read("/real/file"), "a write goes through a link")
		assert.Equal(e, name, b.output(guest("cat", name)))
	}
	require.NoError(e, b.files.Link(e.ctx, "/real/file", "/l/hard"))
	b.output(guest("write", "/l/hard", "shared"))
	assert.Equal(e, "shared", b.read("/real/file"))

	require.NoError(e, b.files.Symlink(e.ctx, "loop", "/l/loop"))
	_, err := b.files.ReadFile(e.ctx, "/l/loop")
	assert.ErrorIs(e, err, syscall.ELOOP)

	require.NoError(e, b.files.Symlink(e.ctx, "/real", "/l/dir"))
	require.NoError(e, b.files.RemoveAll(e.ctx, "/l"))
	assert.Equal(e, "shared", b.read("/real/file"), "a removal does not follow links")
}

// fileErrors checks that each failure matches the error that Linux would give.
func fileErrors(e *env) {
	b := e.createDefault()
	b.write("/file", "")
	_, err := b.files.ReadFile(e.ctx, "/missing")
	assert.ErrorIs(e, err, fs.ErrNotExist)
	var pathErr *fs.PathError
	require.ErrorAs(e, err, &pathErr)
	assert.Equal(e, "/missing", pathErr.Path)

	_, err = b.files.ReadFile(e.ctx, "/tmp")
	assert.ErrorIs(e, err, syscall.EISDIR)
	_, err = b.files.List(e.ctx, "/file")
	assert.ErrorIs(e, err, syscall.ENOTDIR)
	assert.ErrorIs(e, b.files.WriteFile(e.ctx, "/tmp", nil, 0), syscall.EISDIR)
	assert.ErrorIs(e, b.files.WriteFile(e.ctx, "/file/under", nil, 0), syscall.ENOTDIR)
	assert.ErrorIs(e, b.files.Symlink(e.ctx, "x", "/file"), fs.ErrExist)
	assert.ErrorIs(e, b.files.Remove(e.ctx, ""), fs.ErrInvalid)
}

// fifo checks that reading a FIFO or a device is refused, and does not hang.
func fifo(e *env) {
	b := e.createDefault()
	b.output(shell("mkfifo /tmp/fifo"))
	for _, path := range []string{"/tmp/fifo", "/dev/zero"} {
		_, err := b.files.ReadFile(e.ctx, path)
		assert.ErrorIs(e, err, fs.ErrInvalid)
	}
}

// watch checks the events that each kind of change causes.
func watch(e *env) {
	b := e.createDefault()
	require.NoError(e, b.files.Mkdir(e.ctx, "/w/old", 0))
	w, err := b.files.Watch(e.ctx, "/w", true)
	require.NoError(e, err)
	expect := func(path string, op provider.FileOp) {
		e.Helper()
		for want := (sandbox.FileEvent{Path: path, Op: op}); ; {
			change, err := w.Next(e.ctx)
			require.NoError(e, err, "while waiting for %v", want)
			if change == want {
				return
			}
		}
	}
	b.output(guest("write", "/w/old/a", "1"))
	expect("old/a", sandbox.FileCreated)
	expect("old/a", sandbox.FileWritten)
	b.output(guest("mkdir", "/w/new"))
	expect("new", sandbox.FileCreated)
	b.write("/w/new/b", "2")
	expect("new/b", sandbox.FileCreated)
	b.write("/w/old/a", "3")
	expect("old/a", sandbox.FileWritten)
	require.NoError(e, b.files.Chmod(e.ctx, "/w/new/b", 0o600))
	expect("new/b", sandbox.FileModeChanged)
	b.output(guest("rename", "/w/new/b", "/w/c"))
	expect("new/b", sandbox.FileRenamed)
	expect("c", sandbox.FileCreated)
	b.output(guest("remove", "/w/c"))
	expect("c", sandbox.FileRemoved)
	require.NoError(e, w.Close())

	_, err = b.files.Watch(e.ctx, "/missing", false)
	assert.ErrorIs(e, err, fs.ErrNotExist)
}

// view checks Files.FS against the rules of io/fs.
func view(e *env) {
	b := e.createDefault()
	b.write("/v/a.txt", "alpha")
	b.write("/v/dir/empty", "")
	b.write("/v/dir/sub/b.txt", "beta")
	require.NoError(e, b.files.Symlink(e.ctx, "a.txt", "/v/link"))
	assert.NoError(e, fstest.TestFS(b.files.FS(e.ctx, "/v"), "a.txt", "dir/empty", "dir/sub/b.txt", "link"))
}

// permissions checks that Files.As has only the given user's rights.
func permissions(e *env) {
	b := e.createDefault()
	app := b.files.As("app")
	require.NoError(e, b.files.WriteFile(e.ctx, "/tmp/private", []byte("root's"), 0o600))
	_, err := app.ReadFile(e.ctx, "/tmp/private")
	assert.ErrorIs(e, err, fs.ErrPermission)
	assert.ErrorIs(e, app.WriteFile(e.ctx, "/etc/passwd", nil, 0), fs.ErrPermission)

	require.NoError(e, app.WriteFile(e.ctx, "/tmp/apps", nil, 0))
	b.write("/tmp/apps", "rewritten by root")
	assert.Equal(e, appID, b.lstat("/tmp/apps").UID)
}

// fileAttributes checks extended attributes.
func fileAttributes(e *env) {
	b := e.createDefault()
	b.write("/d/file", "")
	require.NoError(e, b.files.SetAttribute(e.ctx, "/d/file", "user.a", "one\x00"))
	require.NoError(e, b.files.SetAttribute(e.ctx, "/d/file", "user.b", ""))
	require.ErrorIs(e, b.files.SetAttribute(e.ctx, "/d/file", "security.capability", ""), sandbox.ErrInvalid)
	list, err := b.files.List(e.ctx, "/d")
	require.NoError(e, err)
	assert.Equal(e, map[string]string{"user.a": "one\x00", "user.b": ""}, list[0].Attributes)
	b.write("/d/file", "new")
	assert.Empty(e, b.lstat("/d/file").Attributes)
}

// chown checks that root, and no other user, can give a file away.
func chown(e *env) {
	b := e.createDefault()
	b.write("/d/file", "")
	require.NoError(e, b.files.Chown(e.ctx, "/d/file", 12, 34))
	info := b.lstat("/d/file")
	assert.Equal(e, [2]int{12, 34}, [2]int{info.UID, info.GID})
	assert.ErrorIs(e, b.files.As("12").Chown(e.ctx, "/d/file", 0, 0), fs.ErrPermission)
}

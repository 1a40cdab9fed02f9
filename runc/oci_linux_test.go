package runc_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

func open(t *testing.T, opts runc.Options) *sandbox.Manager {
	t.Helper()
	testenv.NeedRoot(t)
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{runc.New(opts)}, StateDir: testenv.TempDir(t), CacheDir: testenv.CacheDir(t),
	})
	require.NoError(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

func printed(t *testing.T, sb sandbox.Sandbox, args ...string) string {
	t.Helper()
	result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: args})
	require.NoError(t, err)
	return string(result.Stdout) + string(result.Stderr)
}

// A C library falls back to an older call only on ENOSYS.
func TestASystemCallThatIsNewerThanTheFilterIsAbsent(t *testing.T) {
	sb, err := open(t, runc.Options{}).Create(t.Context(), sandbox.Spec{Isolation: sandbox.Container, Image: "host"})
	require.NoError(t, err)
	assert.Equal(t, unix.ENOSYS, unix.Errno(printed(t, sb, "perl", "-e", "syscall(1000); print chr($!)")[0]))
}

func tmpfs(t *testing.T, flags uintptr) string {
	t.Helper()
	dir := testenv.TempDir(t)
	require.NoError(t, unix.Mount("tmpfs", dir, "tmpfs", flags, "mode=755"))
	t.Cleanup(func() { assert.NoError(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir
}

func TestTheAgentAndBindsMayBeOnHardenedMounts(t *testing.T) {
	testenv.NeedRoot(t)
	agent, shared := filepath.Join(tmpfs(t, unix.MS_NOSUID|unix.MS_NODEV), "sandbox-agent"), tmpfs(t, unix.MS_NOEXEC)
	require.NoError(t, gobuild.Build(t.Context(), "github.com/sandbox/sandbox/cmd/sandbox-agent", agent, false))
	require.NoError(t, os.WriteFile(filepath.Join(shared, "file"), []byte("shown"), 0o644))

	t.Setenv("PATH", filepath.Dir(testenv.Tool(t, "runc"))) // with CRIU, a copy of the agent would run
	sb, err := open(t, runc.Options{Agent: agent}).Create(t.Context(), sandbox.Spec{
		Isolation: sandbox.Container, Image: "host", Binds: []sandbox.Bind{{Host: shared, Guest: "/shared"}},
	})
	require.NoError(t, err)
	assert.Equal(t, "shown", printed(t, sb, "cat", "/shared/file"))
	assert.Regexp(t, ` /shared \w+ ro,nosuid,nodev,noexec`, printed(t, sb, "cat", "/proc/mounts"))
	assert.Regexp(t, `sandbox-agent \w+ ro,`, printed(t, sb, "cat", "/proc/mounts"))
}

//go:build linux

package guest

import (
	"io/fs"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// makeFiles creates empty files with the given modes in a new directory, and returns the directory.
func makeFiles(t *testing.T, modes map[string]fs.FileMode) string {
	dir := t.TempDir()
	for name, mode := range modes {
		path := filepath.Join(dir, name)
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, nil, mode))
	}
	return dir
}

func TestACommandsVariablesOverrideTheDefaults(t *testing.T) {
	user := identity{home: "/home/ann"}
	assert.Equal(t, map[string]string{"PATH": defaultPath, "HOME": "/home/ann"},
		environment(&defaults{}, provider.Command{}, user))

	d := &defaults{env: map[string]string{"PATH": "/image", "A": "image", "B": "image"}}
	cmd := provider.Command{Env: map[string]string{"B": "command", "HOME": ""}, Terminal: &provider.WindowSize{}}
	want := map[string]string{"PATH": "/image", "HOME": "", "TERM": "xterm-256color", "A": "image", "B": "command"}
	assert.Equal(t, want, environment(d, cmd, user))
	assert.Equal(t, "image", d.env["B"], "one command must not change the next one's defaults")
}

func TestAProgramIsFoundAsAShellWouldFindIt(t *testing.T) {
	dir := makeFiles(t, map[string]fs.FileMode{
		"first/both": 0o755, "second/both": 0o755,
		"first/shadowed": 0o644, "second/shadowed": 0o755,
		"first/plain": 0o644, "second/plain": 0o644,
		"first/directory/file": 0o644, "second/directory": 0o755,
		"relative/near": 0o755,
	})
	path := dir + "/first:" + dir + "/second:relative"
	for name, want := range map[string]string{
		"both":               "first/both",
		"shadowed":           "second/shadowed",
		"plain":              "first/plain",
		"directory":          "second/directory",
		"near":               "relative/near",
		"second/both":        "second/both",
		dir + "/second/both": "second/both",
	} {
		program, err := findProgram(name, dir, path)
		require.NoError(t, err, name)
		assert.Equal(t, filepath.Join(dir, want), program, name)
	}
	for _, name := range []string{"absent", "./both", "first/both/below"} {
		_, err := findProgram(name, dir, path)
		assert.ErrorIs(t, err, provider.ErrCommandNotFound, name)
	}
}

func TestABadDirectoryIsNotTakenForAMissingProgram(t *testing.T) {
	dir := makeFiles(t, map[string]fs.FileMode{"program": 0o755})
	for name, want := range map[string]error{"absent": unix.ENOENT, "program": unix.ENOTDIR} {
		_, err := findProgram("program", filepath.Join(dir, name), dir)
		assert.ErrorIs(t, err, want)
		assert.ErrorContains(t, err, "working directory")
		assert.NotErrorIs(t, err, provider.ErrCommandNotFound)
	}
}

func TestAFailedForkIsExplained(t *testing.T) {
	for errno, want := range map[unix.Errno]error{
		unix.ENOENT:  provider.ErrCommandNotFound,
		unix.EACCES:  provider.ErrNotExecutable,
		unix.ENOEXEC: provider.ErrNotExecutable,
		unix.EISDIR:  provider.ErrNotExecutable,
		unix.ETXTBSY: provider.ErrNotExecutable,
		unix.EAGAIN:  provider.ErrLimit,
		unix.E2BIG:   provider.ErrLimit,
		unix.EIO:     unix.EIO,
	} {
		err := explainFork("tool", errno)
		assert.ErrorIs(t, err, want)
		assert.ErrorContains(t, err, `"tool"`)
	}
}

package workspace_test

import (
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/workspace"
)

func TestARepositoryCannotNameAHostFileIntoTheCopy(t *testing.T) {
	for _, script := range []string{
		"git config core.excludesFile '~/canary'",
		"ln -sf ~/canary .git/info/exclude",
		"ln -s ~/canary .git/shallow",
		"git config --global core.excludesFile patterns; ln -s ~/canary patterns",
	} {
		f := newFixture(t)
		f.write(f.home, files{"canary": "dummy-canary\n"})
		f.commit(f.host, files{"a": "x"})
		f.sh(f.host, script)
		f.capture(workspace.Options{History: true})
		assert.Empty(t, f.sh(f.guest, "grep -rl dummy-canary . || true"), script)
	}
}

func TestARepositoryCannotStallACapture(t *testing.T) {
	f := newFixture(t)
	f.commit(f.host, files{".gitignore": ""})
	require.NoError(t, os.Truncate(f.host+"/.gitignore", 5<<20))
	_, err := workspace.Capture(t.Context(), f.store, f.host, workspace.Options{})
	assert.ErrorIs(t, err, workspace.ErrLimit)

	f.write(f.host, files{".gitignore": "", ".git/config": "[include]\npath = 0\n"})
	for i := range 5 {
		f.write(f.host, files{fmt.Sprint(".git/", i): strings.Repeat(fmt.Sprintf("[include]\npath = %d\n", i+1), 6)})
	}
	_, err = workspace.Capture(t.Context(), f.store, f.host, workspace.Options{})
	assert.ErrorContains(t, err, "more than 1000 files")
}

func TestSourceIsNotTakenForCredentials(t *testing.T) {
	source := files{
		"pkg/kubeconfig/load.go": "package kubeconfig\n", "org.example.key/Main.java": "x",
		"locales/en/auth.json": `{"title": "Sign in"}`,
		"gitconfig.go":         "package git\n\ntype login struct {\n\tPassword string\n}\n",
	}
	f := newFixture(t)
	f.write(f.host, source)
	f.write(f.host, files{
		"auth.json": "x", "kubeconfig": "x", ".envs/production": "x",
		"pkg/kubeconfig/admin.conf": "apiVersion: v1\nkind: Config\nusers:\n- user:\n    client-key-data: ZHVtbXk=\n",
	})
	f.capture(workspace.Options{})
	assert.Equal(t, source, f.read(f.guest))
	f.write(f.guest, files{"cmd/kubeconfig/main.go": "package main\n"})
	assert.NoError(t, f.changes().Apply(t.Context(), workspace.Review{}))
}

func TestCredentialsAreKnownByTheDirectoriesAboveTheCheckout(t *testing.T) {
	f := newFixture(t)
	f.host += "/.config"
	f.write(f.host, files{"gh/hosts.yml": "x", "git/credentials": "x", "editor/init": "x"})
	f.capture(workspace.Options{})
	assert.ElementsMatch(t, []string{"gh/hosts.yml", "git/credentials"}, slices.Collect(maps.Keys(f.leftOut())))
}

func TestAnIgnoredGitDirectoryTakesNoLink(t *testing.T) {
	f := newFixture(t)
	f.write(f.host, files{".gitignore": "store\n"})
	f.sh(f.host, "git init -q --separate-git-dir store")
	f.capture(workspace.Options{})
	f.write(f.guest, files{"settings": link + "store/config"})
	f.requireRefused(f.changes(), "left out", "settings")
}

func TestAClosedDirectoryInAnIgnoredOneIsNoObstacle(t *testing.T) {
	f := started(t, files{".gitignore": "data\n", "data/db/rows": "x"})
	f.write(f.guest, files{"new": link + "a"})
	after := f.after()
	require.NoError(t, os.Chmod(f.host+"/data/db", 0))
	t.Cleanup(func() { assert.NoError(t, os.Chmod(f.host+"/data/db", 0o755)) })

	runtime.LockOSThread() // so that the thread, which loses root's rights, ends with the test
	require.NoError(t,
		unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &new([2]unix.CapUserData)[0]))
	changes, err := f.ws.Changes(t.Context(), after, workspace.Gate{})
	require.NoError(t, err)
	assert.NoError(t, changes.Apply(t.Context(), workspace.Review{}))
}

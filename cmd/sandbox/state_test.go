//go:build linux

package main

import (
	"encoding/json"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/snapshot"
)

// succeed returns the output, without its last newline.
func (u *user) succeed(args ...string) string {
	u.Helper()
	got := u.run(args...)
	require.Zero(u, got.status, "%q: %s", args, got.stderr)
	return strings.TrimSuffix(got.stdout, "\n")
}

func TestSnapshotCommands(t *testing.T) {
	u := newUser(t)
	u.succeed("run", "--name=one", "sh", "-c", "mkdir /p; echo 1 >/p/log; echo dummy-leaked-token >'/p/odd\033name'")
	first := u.succeed("snapshot", "create", "one", "--dir=/p", "--label", "stage=a,b")
	u.succeed("run", "--name=one", "sh", "-c", "echo 2 >>/p/log; rm /p/odd*")
	second, whole := u.succeed("snapshot", "create", "one", "--dir=/p"), u.succeed("snapshot", "create", "one")
	assert.Equal(t, "modified  log\nremoved   odd\\x1bname", u.succeed("snapshot", "diff", first[:8], second))
	assert.Regexp(t, first+` +directory .* stage=a,b\n(?s:.*)last save of sandbox one`, u.succeed("snapshot", "ls"))
	assert.Equal(t, "1\n2\n1",
		u.succeed("run", "--provider=runc", "--from", whole, "--mount", first+":/m", "cat", "/p/log", "/m/log"))

	u.env = append(u.env, "TOKEN=dummy-leaked-token")
	assert.Equal(t, outcome{1, "TOKEN: 1 in odd\\x1bname\n", ""}, u.run("snapshot", "scan", first, "TOKEN"))
	assert.Equal(t, outcome{}, u.run("snapshot", "scan", whole, "--secret", "TOKEN@api.test"))

	other, archive := newUser(t), filepath.Join(t.TempDir(), "archive")
	u.succeed("snapshot", "export", second, archive)
	assert.Contains(t, other.run("run", "--mount", second+":/m", "true").stderr, "not found")
	assert.Equal(t, second, other.succeed("snapshot", "import", archive))
	again := []string{
		"run", "--name=two", "--persist=directory", "--mount", second + ":/m", "--volume=v:/v", "sh",
		"-c", "echo 3 | tee -a /m/log >>/v/log; cat /m/log /v/log",
	}
	other.succeed(again...)
	assert.Equal(t, "1\n2\n3\n3\n3\n3", other.succeed(again...), "the same line goes on, and does not start afresh")

	u.succeed("snapshot", "pin", first)
	assert.Contains(t, u.run("snapshot", "rm", first).stderr, "unpin it first")
	u.succeed("snapshot", "rm", second, whole)
	u.succeed("rm", "one")
	u.succeed("gc")
	var left []snapshot.Info
	require.NoError(t, json.Unmarshal([]byte(u.succeed("snapshot", "ls", "--json")), &left))
	require.Len(t, left, 1)
	assert.Equal(t, "1", u.succeed("run", "--mount", first+":/m", "cat", "/m/log"))
}

// The interpreter starts before its secret is bound, and each run is a new host process.
func TestAnInterpreterOutlivesItsHostProcess(t *testing.T) {
	w := startWeb(t, webtest.PackageMirror(t))
	const server = `mkfifo /tmp/in /tmp/out; python3 -c '
import itertools, os, urllib.request as u
for count in itertools.count(1):
    open("/tmp/in").read()
    answer = u.urlopen(u.Request("https://api.test", headers={"Authorization": "Bearer " + os.environ["KEY"]})).read().decode()
    with open("/tmp/out", "w") as out: print(count, answer, end="", file=out)' >/dev/null 2>&1 &`
	const ask = "echo >/tmp/in; cat /tmp/out"
	onEachEngine(t, func(u *user, provider string) {
		assert.Equal(u, "1 accepted", u.succeed(w.args(u, server+ask, provider, "--name=warm", "--persist=memory")...))
		assert.Equal(u, "2 accepted", u.succeed(w.args(u, ask, "--name=warm")...))
		assert.Equal(u, "accepted\naccepted", u.succeed(w.args(u, onBothHosts(clients["curl"]), "--name=warm")...))
		assert.Equal(u, "3 accepted", u.succeed(w.args(u, ask, "--name=warm")...))

		got := u.run("run", "--name=warm", "--memory=1GiB", "true")
		assert.Contains(u, got.stderr, `the memory limit was "2 GiB" and is "1 GiB"`)
		count := "grep -lx python3 /proc/*/comm | wc -l"
		if provider == "--provider=runc" { // gVisor does not declare exact metadata, so its FIFOs are in its memory alone
			count = "test -p /tmp/in && " + count
		}
		assert.Equal(u, "0", u.succeed("run", "--name=warm", "--files-only", "sh", "-c", count))
	})
}

func TestAResumedSandboxServesRealClients(t *testing.T) {
	w := startWeb(t, webtest.PackageMirror(t))
	onEachEngine(t, func(u *user, provider string) {
		u.succeed(w.args(u, "true", provider, "--name=warm", "--persist=memory")...)
		for program, script := range clients {
			assert.Equal(u, "accepted\naccepted", u.succeed(w.args(u, onBothHosts(script), "--name=warm")...), program)
		}
	})
}

func TestAnEngineUpgradeStrandsNobody(t *testing.T) {
	u, upgraded := newUser(t), t.TempDir()
	u.succeed("run", "--provider=runc", "--name=old", "--persist=memory", "sh", "-c", "echo kept >/file")
	wrapper := "#!/bin/sh\n[ \"$1\" != --version ] || exec echo runc version 99.0\nexec " + testenv.Tool(t,
		"runc") + " \"$@\"\n"
	require.NoError(t, os.WriteFile(filepath.Join(upgraded, "runc"), []byte(wrapper), 0o755))
	u.env = append(u.env, "PATH="+upgraded+":"+strings.TrimPrefix(u.env[len(u.env)-1], "PATH="))
	got := u.run("run", "--name=old", "true")
	assert.Equal(t, 125, got.status)
	assert.Regexp(t, `engine was "runc [^"]+" and is "runc 99.0".*files only`, got.stderr)
	assert.Equal(t, "kept", u.succeed("run", "--name=old", "--files-only", "cat", "/file"))
}

func TestAKillDuringASaveLeavesAWholeOne(t *testing.T) {
	u, random := newUser(t), rand.New(rand.NewPCG(1, 0))
	const step = `sha256sum -c --quiet /sums && head -c 20M /dev/urandom >/a && cp /a /b && sha256sum /a /b >/sums && echo`
	u.succeed("run", "--provider=runc", "--name=n", "--persist=memory", "sh", "-c", "sha256sum /etc/hosts >/sums")
	cmd := u.start("run", "--name=n", "sh", "-c", step)
	began := time.Now()
	require.Zero(t, statusOf(cmd))
	for range 8 {
		cmd := u.start("run", "--name=n", "sh", "-c", step)
		time.Sleep(time.Duration(random.Float64() * float64(min(time.Since(began), 400*time.Millisecond))))
		_ = cmd.Process.Kill() // it may have finished
		statusOf(cmd)
	}
	u.succeed("gc")
	u.succeed("run", "--name=n", "sh", "-c", step)
	images, _ := os.ReadDir(u.memoryDir)
	assert.Empty(t, images)
}

func TestAFullStoreLosesNoEarlierSave(t *testing.T) {
	u := newUser(t)
	stores := filepath.Join(u.stateDir, "namespaces")
	u.succeed("gc")
	require.NoError(t, os.MkdirAll(stores, 0o700))
	require.NoError(t, unix.Mount("tmpfs", stores, "tmpfs", 0, "size=4m"))
	defer unix.Unmount(stores, unix.MNT_DETACH) //nolint:errcheck // the clean-up would fail too
	u.succeed("run", "--provider=runc", "--name=n", "sh", "-c", "echo one >/file")

	got := u.run("run", "--name=n", "sh", "-c", "echo two >/file; head -c 8M /dev/urandom >/large")
	assert.Equal(t, 125, got.status)
	assert.Regexp(t, `(?s)last save stands.*no space left on device.*is kept in`, got.stderr)
	assert.Contains(t, u.succeed("ls"), "went back to its save")

	// With room in the store, the next use saves the remains.
	resize := func(size string) { require.NoError(t, unix.Mount("", stores, "", unix.MS_REMOUNT, "size="+size)) }
	resize("64m")
	assert.Equal(t, "two", u.succeed("run", "--name=n", "cat", "/file"))
	assert.Equal(t, "[]", u.succeed("unsaved", "ls", "--json"))

	// Without room it goes on from the last save, and the files can be copied out.
	resize("24m")
	got = u.run("run", "--name=n", "sh", "-c", "echo three >/file; head -c 24M /dev/urandom >/larger")
	assert.Equal(t, 125, got.status)
	assert.Equal(t, "two", u.succeed("run", "--name=n", "cat", "/file"))
	assert.Regexp(t, `\n[a-z2-7]{20} +n +.*no space left`, u.succeed("unsaved", "ls"))
	rescued := filepath.Join(testenv.TempDir(t), "rescued")
	u.succeed("unsaved", "cp", "n", rescued)
	text, err := os.ReadFile(filepath.Join(rescued, "file"))
	require.NoError(t, err)
	assert.Equal(t, "three\n", string(text))
	u.succeed("rm", "n")
	kept, _ := filepath.Glob(filepath.Join(u.stateDir, "unsaved", "*"))
	assert.Empty(t, kept)
}

func TestALateSecretOnTheCommandLine(t *testing.T) {
	u := newUser(t)
	u.env = append(u.env, "PASSWORD=dummy-password")
	got := u.run("run", "--name=n", "--persist=memory", "--late-secret=PASSWORD", "sh",
		"-c", "echo $PASSWORD; echo kept >/file")
	assert.Equal(t, "dummy-password\n", got.stdout)
	assert.Contains(t, got.stderr, "only its files")
	assert.Equal(t, "kept", u.succeed("run", "--name=n", "sh", "-c", "cat /file; printf %s $PASSWORD"))
}

//go:build linux

package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// background starts the sandbox "dev" with `run -d`, and removes it when the test ends.
func (u *user) background(args ...string) {
	require.Equal(u, "dev", u.succeed(append([]string{"run", "-d", "--name=dev"}, args...)...))
	u.Cleanup(func() {
		cmd := exec.CommandContext(context.WithoutCancel(u.Context()), filepath.Join(bin, "sandbox"), "rm", "-f", "dev")
		cmd.Env = u.env
		output, err := cmd.CombinedOutput()
		assert.NoError(u, err, "%s", output)
	})
}

func (u *user) await(want string, args ...string) {
	u.Helper()
	require.EventuallyWithT(u, func(c *assert.CollectT) {
		assert.Regexp(c, want, u.run(args...).stdout)
	}, time.Minute, 20*time.Millisecond)
}

// awaitText reads r until want has come.
func awaitText(t require.TestingT, r io.Reader, want string) {
	var seen []byte
	for buf := make([]byte, 1); !bytes.Contains(seen, []byte(want)); seen = append(seen, buf[0]) {
		_, err := io.ReadFull(r, buf)
		require.NoError(t, err, "%q came, and not %q", seen, want)
	}
}

func TestASecondTerminalAsDockersUsersTypeIt(t *testing.T) {
	u := newUser(t)
	const main = `trap 'echo stopped | tee /root/last; exit' TERM; echo out; echo err >&2; while :; do sleep 0.1; done`
	u.background("--provider=gvisor", "--", "sh", "-c", main)
	assert.Equal(t, "dev", u.succeed("ps", "-q"))
	assert.Regexp(t, `1 +\d+ +running +sh -c trap`, u.succeed("ps", "dev"))
	require.Eventually(t, func() bool { return u.run("logs", "dev") == outcome{0, "out\n", "err\n"} }, time.Minute, 20*time.Millisecond)

	assert.Equal(t, outcome{3, "typed 1 /tmp\n", ""},
		u.pipe("typed", "exec", "-i", "-e", "A=1", "-w", "/tmp", "dev", "--", "sh", "-c", "echo $(cat) $A $PWD; exit 3"))
	assert.Equal(t, exitNotFound, u.run("exec", "dev", "no-such-program").status)
	shell, terminal := u.onTerminal("exec", "-it", "dev", "sh")
	_, err := terminal.WriteString("test -t 0 && echo $((6*7)); exit 5\n")
	require.NoError(t, err)
	awaitText(t, terminal, "42")
	assert.Equal(t, 5, statusOf(shell))

	project, back := u.project("sub/file", "copied"), t.TempDir()
	u.succeed("cp", project+"/.", "dev:/root/project")
	u.succeed("cp", "dev:/root/project/sub", back)
	copied, err := os.ReadFile(filepath.Join(back, "sub", "file"))
	require.NoError(t, err)
	assert.Equal(t, "copied", string(copied))
	id := u.succeed("snapshot", "create", "dev")
	assert.Equal(t, "copied", u.succeed("run", "--provider=gvisor", "--from", id, "cat", "/root/project/sub/file"))

	var found []inspection
	require.NoError(t, json.Unmarshal([]byte(u.succeed("inspect", "dev")), &found))
	assert.Equal(t, sandbox.Running, found[0].State)
	assert.Len(t, found[0].Commands, 1)

	follower := u.command("logs", "-f", "-n", "0", "dev")
	var followed bytes.Buffer
	follower.Stdout = &followed
	require.NoError(t, follower.Start())
	u.succeed("stop", "dev")
	assert.Zero(t, statusOf(follower))
	assert.Equal(t, "stopped", u.succeed("logs", "-n", "1", "dev"))
	assert.Empty(t, u.succeed("ps", "-q"))
	assert.Contains(t, u.run("exec", "dev", "true").stderr, `sandbox "dev" is paused`)
	u.succeed("cp", "dev:/root/last", back)
	assert.FileExists(t, filepath.Join(back, "last"))
}

func TestAttachLeavesTheCommandRunningAtItsKeys(t *testing.T) {
	u := newUser(t)
	u.background("--provider=runc", "-it", "--", "sh")
	for _, step := range [][2]string{{"kept=4; echo $((kept+38))\n", "42"}, {"echo $((kept+39))\n", "43"}} {
		attached, terminal := u.onTerminal("attach", "dev")
		_, err := terminal.WriteString(step[0])
		require.NoError(t, err)
		awaitText(t, terminal, step[1])
		_, err = terminal.Write([]byte{controlP, controlQ})
		require.NoError(t, err)
		assert.Zero(t, statusOf(attached))
	}
	assert.Contains(t, u.run("rm", "dev").stderr, "in use")
}

func TestARunAdoptsWhatAKilledOneLeftRunning(t *testing.T) {
	u := newUser(t)
	first := u.start("run", "--provider=gvisor", "--name=dev", "--outlive=5m", "--", "sh", "-c", "echo; exec sleep 1234")
	require.NoError(t, first.Process.Kill())
	statusOf(first)
	u.await(`dev .*detached`, "ps")
	assert.Contains(t, u.run("exec", "dev", "true").stderr, "takes no commands until it is resumed")
	for range 2 {
		assert.Contains(t, u.succeed("run", "--name=dev", "--", "sh", "-c", "cat /proc/[0-9]*/cmdline"), "sleep\x001234")
	}
	u.succeed("stop", "dev")
	u.await(`dev .*paused`, "ps", "-a")
}

func TestRealSSHClientsNeedNoServerInTheImage(t *testing.T) {
	u := newUser(t)
	u.background("--provider=gvisor", "--", "python3", "-m", "http.server", "-b", "127.0.0.1", "-d", "/root", "8000")
	work := u.project("project/a", "first", "project/sub/b", "second", "config", `Host *.sandbox
		ProxyCommand sandbox ssh %h
		StrictHostKeyChecking accept-new
		UserKnownHostsFile known
		LogLevel ERROR
		BatchMode yes`)
	testenv.Tool(t, "rsync")
	script := func(text string) string {
		t.Helper()
		return u.bash("-ec", `cd "$0"; ssh() { command ssh -F config "$@"; }; `+text, work)
	}
	assert.Equal(t, "typed\nstatus 3", script(`echo typed | ssh dev.sandbox 'cat; exit 3' || echo status $?`))
	assert.Contains(t, script(`ssh -tt dev.sandbox tty </dev/null`), "/dev/pts/")

	script(`head -c 5000000 /dev/urandom >project/large; chmod 750 project/a; ln -s a project/link
		touch -d 2020-01-02T03:04:05Z project/a`)
	for name, copies := range map[string]string{
		"scp":    `scp -F config -rp project dev.sandbox:/root/$tool; scp -F config -rp dev.sandbox:/root/$tool $tool`,
		"legacy": `scp -O -F config -rp project dev.sandbox:/root/$tool; scp -O -F config -rp dev.sandbox:/root/$tool $tool`,
		"rsync":  `export RSYNC_RSH='ssh -F config'; rsync -a project/ dev.sandbox:/root/$tool; rsync -a dev.sandbox:/root/$tool .`,
	} {
		assert.Equal(t, "750 1577934245", script("tool="+name+"; "+copies+`; diff -r project $tool; stat -c '%a %Y' $tool/a`), name)
	}
	// scp writes into a file that exists, and reput adds to one.
	assert.Equal(t, "short\nshort and longer", script(`printf short >small; scp -F config small dev.sandbox:/root/scp/large
		ssh dev.sandbox 'cat /root/scp/large; echo'; printf 'SHORT and longer' >small
		echo reput small /root/scp/large | sftp -F config -b - dev.sandbox >/dev/null; ssh dev.sandbox cat /root/scp/large`))
	assert.Contains(t, script(`printf '%s\n' 'cd /root' 'mkdir new' 'put project/a new/a' 'rename new/a new/b' 'ls new' |
		sftp -F config -b - dev.sandbox`), "\nnew/b")

	assert.Equal(t, "first", script(`command ssh -F config -N -L "$PWD/port:localhost:8000" dev.sandbox >/dev/null 2>&1 &
		trap "kill $!" EXIT
		curl -fs --retry 60 --retry-all-errors --retry-delay 1 --unix-socket port http://guest/scp/a`))
	assert.Contains(t, script(`ssh -v -W other.test:80 dev.sandbox 2>&1 </dev/null || true`), "only the sandbox's own ports")
}

// The far side here is this machine, under another state directory.
func TestViaUsesAnotherMachinesEngines(t *testing.T) {
	u := newUser(t)
	farDir := testenv.TempDir(t)
	via := "--via=env 'SANDBOX_STATE_DIR=" + farDir + "'"
	u.succeed("run", via, "--provider=gvisor", "--name=far", "--", "sh", "-c", "echo kept >/root/file")
	assert.Equal(t, "kept", u.succeed("run", via, "--name=far", "cat", "/root/file"))
	assert.DirExists(t, filepath.Join(farDir, "cache", "remote", "trees"))
	assert.NoDirExists(t, filepath.Join(farDir, "audit"))
	assert.Empty(t, testenv.Leftovers(t, filepath.Join(farDir, "remote")))
	assert.Contains(t, u.run("run", via, "--provider=gvisor", "--bind", t.TempDir()+":/x", "true").stderr, "another machine")
	require.Eventually(t, func() bool {
		sessions, _ := os.ReadDir(filepath.Join(farDir, "remote", "sessions"))
		return len(sessions) == 0
	}, 2*time.Minute, 20*time.Millisecond)
}

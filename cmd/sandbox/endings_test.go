//go:build linux

package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/stall"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

const (
	edit      = "echo second >notes; "
	notesEdit = "-first\n+second"
)

// A job is a run that writes a patch of a workspace, in the place of an older one.
type job struct {
	*exec.Cmd
	u      *user
	patch  string
	stderr bytes.Buffer
}

func (u *user) job(script string, flags ...string) *job {
	checkout, _ := checkoutWithNotes(u.T)
	require.NoError(u, os.WriteFile(filepath.Join(checkout, ".gitignore"), []byte("*.log\n"), 0o644))
	j := &job{u: u, patch: u.file("an older patch")}
	j.Cmd = u.command(slices.Concat([]string{"run", "--workspace", checkout, "--patch", j.patch}, flags,
		[]string{"sh", "-c", script})...)
	j.Stderr = &j.stderr
	return j
}

// startAndRead starts the job, reads its first line, and returns the pipe that has the rest.
func (j *job) startAndRead(withStderr bool) *os.File {
	reader, writer, err := os.Pipe()
	require.NoError(j.u, err)
	j.u.Cleanup(func() { reader.Close() })
	j.Stdout = writer
	if withStderr {
		j.Stderr = writer
	}
	require.NoError(j.u, j.Start())
	require.NoError(j.u, writer.Close())
	_, err = bufio.NewReader(reader).ReadString('\n')
	require.NoError(j.u, err)
	return reader
}

// assertDelivered waits for the job, which must have written its patch and kept nothing.
func (j *job) assertDelivered(status int) {
	j.u.Helper()
	if j.Process == nil {
		require.NoError(j.u, j.Start())
	}
	assert.Equal(j.u, status, statusOf(j.Cmd), j.stderr.String())
	patch, _ := os.ReadFile(j.patch)
	assert.Contains(j.u, string(patch), notesEdit, j.stderr.String())
	assert.NotContains(j.u, j.u.succeed("ls"), "kept-")
	assert.NotContains(j.u, j.u.succeed("snapshot", "ls"), "use=changes")
}

func (j *job) signalTree(sig syscall.Signal) {
	for _, pid := range append([]int{j.Process.Pid}, testenv.Descendants(j.Process.Pid)...) {
		_ = syscall.Kill(pid, sig) // it may have ended with another
	}
}

func (u *user) keptName(message string) string {
	u.Helper()
	found := regexp.MustCompile("sandbox changes ([a-z0-9-]+)").FindStringSubmatch(message)
	require.NotNil(u, found, message)
	return found[1]
}

func TestThePatchIsWrittenWhateverBecomesOfTheOutput(t *testing.T) {
	u, runc := newUser(t), "--provider=runc"
	j := u.job(edit+"yes", runc)
	require.NoError(t, j.startAndRead(true).Close())
	j.assertDelivered(128 + 13)

	full, err := os.OpenFile("/dev/full", os.O_WRONLY, 0)
	require.NoError(t, err)
	defer full.Close()
	for _, flags := range [][]string{{runc}, {runc, "--json"}} {
		j = u.job(edit+"echo x", flags...)
		j.Stdout = full
		j.assertDelivered(exitFailed)
	}

	j = u.job(edit+"yes", runc, "--timeout=3s")
	j.startAndRead(true)
	j.assertDelivered(exitTimedOut)

	j = u.job(edit+"trap '' TERM; yes", runc)
	j.startAndRead(false)
	require.NoError(t, j.Process.Signal(syscall.SIGTERM))
	j.assertDelivered(128 + 15)
}

func TestThePatchIsWrittenWhateverEndsTheSandbox(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		j := u.job(edit+"sleep 1000", provider, "-f", u.file("lifetime: 4s"))
		j.assertDelivered(exitFailed)
		assert.Contains(u, j.stderr.String(), "lifetime")

		j = u.job(edit+"echo start; exec sleep 1000", provider)
		j.startAndRead(false)
		j.signalTree(syscall.SIGTERM)
		j.assertDelivered(128 + 15)

		j = u.job(edit+"echo start; sleep 1000", provider)
		j.startAndRead(false)
		for _, pid := range testenv.Descendants(j.Process.Pid) {
			testenv.Kill(pid)
		}
		j.assertDelivered(exitFailed)

		j = u.job(edit+`truncate -s 1G /tmp/big; exec python3 -c 'open("/tmp/big", "rb").read()'`, provider,
			"--memory=256MiB")
		j.assertDelivered(137)
		assert.Contains(u, j.stderr.String(), "out of memory")

		j = u.job(edit+"echo start; sleep 1000", provider)
		j.startAndRead(false)
		j.signalTree(syscall.SIGKILL)
		statusOf(j.Cmd)
		name := u.keptName(u.run("ls").stderr)
		assert.Contains(u, u.succeed("changes", name), notesEdit)
		assert.Contains(u, u.succeed("audit", "show", name), "modified notes")
	})
}

func TestWhatIsRefusedIsKeptAndLeavesNoOlderPatch(t *testing.T) {
	u := newUser(t)
	withSecret := []string{"--provider=runc", "--late-secret=ONLY_ON_THE_HOST"}
	u.job(edit+"echo $ONLY_ON_THE_HOST | tee debug.log .git/token", withSecret...).assertDelivered(0)
	u.job(edit+"touch .envrc", "--provider=runc", "--approve=.envrc").assertDelivered(0)

	for file, script := range map[string]string{".envrc": "touch .envrc", "leak": "echo $ONLY_ON_THE_HOST >leak"} {
		j := u.job(edit+script, withSecret...)
		require.NoError(t, j.Start())
		assert.Equal(t, exitFailed, statusOf(j.Cmd))
		assert.NoFileExists(t, j.patch)
		assert.Contains(t, j.stderr.String(), file)
		name := u.keptName(j.stderr.String())
		got := u.run("changes", name, "--skip=.envrc")
		assert.Contains(t, got.stdout, notesEdit, got.stderr)
		assert.NotContains(t, got.stdout+got.stderr, "dummy-secret")
		assert.Equal(t, file == "leak", regexp.MustCompile("left out.*leak").MatchString(got.stderr), got.stderr)
	}
}

func TestASandboxThatDoesNotStartLeavesNoOlderPatch(t *testing.T) {
	u := newUser(t)
	for _, args := range [][]string{{"run", "true"}, {"mcp"}} {
		patch := u.file("an older patch")
		flags := []string{"--provider=runc", "--image=dir:/absent", "--workspace", t.TempDir(), "--patch", patch}
		assert.Equal(t, exitFailed, u.run(slices.Insert(args, 1, flags...)...).status)
		assert.NoFileExists(t, patch, args[0])
	}
}

func TestTheTimeoutHoldsIfTheReaderStalledBeforeTheCommand(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	defer writer.Close()
	size, err := unix.FcntlInt(writer.Fd(), unix.F_GETPIPE_SZ, 0)
	require.NoError(t, err)
	_, err = writer.Write(make([]byte, size))
	require.NoError(t, err)

	// It has a name to tell of before it starts the command.
	cmd := newUser(t).command("run", "--provider=runc", "--persist=filesystem", "--timeout=1s", "sleep", "1000")
	cmd.Stderr = writer
	require.NoError(t, cmd.Start())
	assert.Equal(t, exitTimedOut, statusOf(cmd))
}

func TestASlowReaderGetsAllOfALongText(t *testing.T) {
	reader, writer, err := os.Pipe()
	require.NoError(t, err)
	defer reader.Close()
	out := newOutputStream(writer)
	out.guard.LimitEach() // as a signal does
	const chunks = 64
	written := make(chan error, 1)
	go func() {
		defer writer.Close()
		_, err := out.Write(make([]byte, chunks*outputChunk))
		written <- err
	}()
	for range chunks {
		time.Sleep(3 * stall.MaxWrite / 2 / chunks)
		_, err := io.CopyN(io.Discard, reader, outputChunk)
		require.NoError(t, err)
	}
	assert.NoError(t, <-written)
}

func TestJSONHasTheOutputOfASandboxThatDied(t *testing.T) {
	u := newUser(t)
	got := u.run("run", "--provider=runc", "--json", "-f", u.file("lifetime: 4s"), "sh", "-c", "echo early; sleep 1000")
	assert.Equal(t, exitFailed, got.status)
	var result struct {
		Stdout   string
		ExitCode int
	}
	require.NoError(t, json.Unmarshal([]byte(got.stdout), &result), got.stderr)
	assert.Equal(t, "early\n", result.Stdout)
	assert.NotZero(t, result.ExitCode)
}

func TestChangesOfANamedSandbox(t *testing.T) {
	u := newUser(t)
	checkout, notes := checkoutWithNotes(t)
	first := []string{"run", "--provider=runc", "--name=dev", "--workspace", checkout, "--leave-out=a"}
	u.succeed(append(first, "sh", "-c", edit+"touch .envrc")...)
	u.succeed(append(first, "true")...)
	assert.Contains(t, u.run(append(first, "--leave-out=b", "true")...).stderr, "other rules")

	assert.Contains(t, u.run("changes", "dev", "--apply").stderr, "--approve")
	assert.Equal(t, "first\n", notes())
	u.succeed("changes", "dev", "--apply", "--approve=.envrc")
	assert.Equal(t, "second\n", notes())

	u.succeed("run", "--provider=runc", "--name=plain", "true")
	for name, want := range map[string]string{"plain": "has no workspace", "absent": "not found", "a/b": "not a name"} {
		got := u.run("changes", name)
		assert.Equal(t, exitFailed, got.status)
		assert.Contains(t, got.stderr, want)
	}
}

func TestJSONHasTheExactOutput(t *testing.T) {
	var result struct {
		Stdout                     string
		StdoutBase64, StderrBase64 []byte
	}
	printed := newUser(t).succeed("run", "--provider=runc", "--json", "sh", "-c", `printf 'caf\351'; echo text >&2`)
	require.NoError(t, json.Unmarshal([]byte(printed), &result))
	assert.Equal(t, "caf\uFFFD", result.Stdout)
	assert.Equal(t, []byte("caf\xe9"), result.StdoutBase64)
	assert.Nil(t, result.StderrBase64)
}

// onTerminal starts the program as the leader of a new terminal's session, and returns the terminal's other end.
func (u *user) onTerminal(args ...string) (*exec.Cmd, *os.File) {
	master, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(u, err)
	require.NoError(u, unix.IoctlSetPointerInt(int(master.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetUint32(int(master.Fd()), unix.TIOCGPTN)
	require.NoError(u, err)
	slave, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	require.NoError(u, err)
	defer slave.Close()
	cmd := u.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = slave, slave, slave
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	require.NoError(u, cmd.Start())
	return cmd, master
}

func TestAClosedTerminalEndsOnlyTheForegroundCommand(t *testing.T) {
	const detach = "setsid sh -c 'touch /tmp/$0; exec sleep $0' %d >/dev/null 2>&1 </dev/null & until [ -e " +
		"/tmp/%[1]d ]; do :; done; "
	onEachEngine(t, func(u *user, provider string) {
		for i, c := range []struct{ flag, foreground string }{
			{"-it", "sh -c 'echo ready; exec sleep 2000'; true"},
			{"-it", "trap '' HUP; while :; do echo ready; done"},
			{"-i", "sleep 2001 & while :; do echo ready; done"},
		} {
			script := fmt.Sprintf(detach, 1000+i) + c.foreground
			cmd, terminal := u.onTerminal("run", provider, "--name=n", "--persist=memory", c.flag, "sh", "-c", script)
			for lines := bufio.NewScanner(terminal); lines.Scan() && !bytes.Contains(lines.Bytes(), []byte("ready")); {
				u.Log(lines.Text())
			}
			require.NoError(u, terminal.Close())
			assert.Contains(u, []int{128 + 1, 128 + 9}, statusOf(cmd), c)
		}
		left := u.succeed("run", "--name=n", "sh", "-c", "cat /proc/[0-9]*/cmdline | tr '\\0' ' '")
		assert.Equal(u, []string{"sleep 1000", "sleep 1001", "sleep 1002"},
			slices.Sorted(slices.Values(regexp.MustCompile(`sleep \d+`).FindAllString(left, -1))))
	})
}

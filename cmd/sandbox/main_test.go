//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// bin holds the program and its agent, as they would be shipped.
var bin string

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) == "sandbox" {
		main()
	}
	status, err := installAndRun(m)
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		status = 1
	}
	os.Exit(status)
}

func installAndRun(m *testing.M) (_ int, err error) {
	if bin, err = os.MkdirTemp("", "sandboxtest-"); err != nil {
		return 0, err
	}
	defer os.RemoveAll(bin)
	self, err := os.Executable()
	if err == nil {
		err = os.Symlink(self, filepath.Join(bin, "sandbox"))
	}
	if err == nil {
		err = gobuild.Build(context.Background(), "../sandbox-agent", filepath.Join(bin, "sandbox-agent"), false)
	}
	if err != nil {
		return 0, err
	}
	return m.Run(), nil
}

// A user has a state directory, and an environment to run the program in.
type user struct {
	*testing.T
	stateDir, memoryDir string
	env                 []string
}

func newUser(t *testing.T) *user {
	testenv.NeedRoot(t)
	testenv.Tool(t, "runc")
	u := &user{T: t, stateDir: testenv.TempDir(t), memoryDir: testenv.MemoryDir(t)}
	u.env = []string{
		"SANDBOX_STATE_DIR=" + u.stateDir, "SANDBOX_MEMORY_DIR=" + u.memoryDir, "HOME=" + t.TempDir(),
		"ONLY_ON_THE_HOST=dummy-secret",
		"PATH=" + bin + ":" + filepath.Dir(testenv.Tool(t, "runsc")) + ":" + os.Getenv("PATH"),
	}
	t.Cleanup(func() { require.Empty(t, testenv.Leftovers(t, u.stateDir)) })
	return u
}

func onEachEngine(t *testing.T, test func(u *user, provider string)) {
	for _, provider := range []string{"gvisor", "runc"} {
		t.Run(provider, func(t *testing.T) { test(newUser(t), "--provider="+provider) })
	}
}

func (u *user) command(args ...string) *exec.Cmd {
	ctx, cancel := context.WithTimeout(u.Context(), 10*time.Minute)
	u.Cleanup(cancel)
	cmd := exec.CommandContext(ctx, filepath.Join(bin, "sandbox"), args...)
	cmd.Env = u.env
	return cmd
}

type outcome struct {
	status         int
	stdout, stderr string
}

func (u *user) pipe(stdin string, args ...string) outcome {
	var stdout, stderr bytes.Buffer
	cmd := u.command(args...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = strings.NewReader(stdin), &stdout, &stderr
	_ = cmd.Run() // the status says how it went
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

func (u *user) run(args ...string) outcome { return u.pipe("", args...) }

// start runs the program until it has printed its first line.
func (u *user) start(args ...string) *exec.Cmd {
	cmd := u.command(args...)
	cmd.Stderr = u.Output()
	stdout, err := cmd.StdoutPipe()
	require.NoError(u, err)
	require.NoError(u, cmd.Start())
	_, err = bufio.NewReader(stdout).ReadString('\n')
	require.NoError(u, err)
	return cmd
}

func statusOf(cmd *exec.Cmd) int {
	_ = cmd.Wait() // the status says how it went
	return cmd.ProcessState.ExitCode()
}

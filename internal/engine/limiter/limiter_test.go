//go:build linux

package limiter_test

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

const mebibyte = 1 << 20

// These tests run their own binary as a supervisor, in new namespaces, and under it as an agent that obeys no
// request. The conformance suite has the real ones.
func TestMain(m *testing.M) {
	roles := map[string]func() error{"supervisor": beSupervisor, "agent": beAgent}
	role, ok := roles[os.Args[0]]
	if !ok {
		m.Run()
		return
	}
	if err := role(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func beSupervisor() error {
	unix.CloseOnExec(3)
	var cfg limiter.Config
	if err := json.Unmarshal([]byte(os.Args[1]), &cfg); err != nil {
		return err
	}
	if err := unix.Mount("proc", "/proc", "proc", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, ""); err != nil {
		return err
	}
	agent := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"agent"}, Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWPID | unix.CLONE_NEWIPC | unix.CLONE_NEWNET},
	}
	if err := agent.Start(); err != nil {
		return err
	}
	if _, err := limiter.Run(os.NewFile(3, "limiter"), cfg, agent.Process.Pid); err != nil {
		return err
	}
	_ = agent.Wait() // the client says how it ended
	return nil
}

// beAgent takes what each line of its input names, and answers with a line.
func beAgent() error {
	var held [][]byte
	for {
		var kind string
		var amount int
		if _, err := fmt.Scanln(&kind, &amount); errors.Is(err, io.EOF) {
			return nil
		}
		for range amount {
			switch kind {
			case "memory":
				held = append(held, bytes.Repeat([]byte{1}, mebibyte))
			case "sockets":
				if err := fillSocket(); err != nil {
					return err
				}
			case "threads":
				go func() {
					runtime.LockOSThread()
					time.Sleep(time.Hour)
				}()
			}
		}
		fmt.Println(len(held))
	}
}

// fillSocket leaves 128 KiB unread in a socket whose peer is closed.
func fillSocket() error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fds[0])
	_, err = unix.Write(fds[0], make([]byte, 128<<10))
	return err
}

type sandbox struct {
	*limiter.Client
	orders  io.Writer
	answers *bufio.Scanner
}

func start(t *testing.T, cfg limiter.Config) sandbox {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	theirs := os.NewFile(uintptr(fds[1]), "supervisor's end")
	defer theirs.Close()
	encoded, err := json.Marshal(cfg)
	require.NoError(t, err)
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{"supervisor", string(encoded)}, Stderr: os.Stderr,
		ExtraFiles: []*os.File{theirs},
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags:  unix.CLONE_NEWUSER | unix.CLONE_NEWPID | unix.CLONE_NEWNS,
			UidMappings: []syscall.SysProcIDMap{{HostID: os.Geteuid(), Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{HostID: os.Getegid(), Size: 1}},
		},
	}
	orders, err := cmd.StdinPipe()
	require.NoError(t, err)
	answers, err := cmd.StdoutPipe()
	require.NoError(t, err)
	if err := cmd.Start(); err != nil {
		testenv.Skip(t, "no user namespaces: %v", err)
	}
	overdue := time.AfterFunc(2*time.Minute, func() { _ = cmd.Process.Kill() })
	t.Cleanup(func() {
		overdue.Stop()
		_ = cmd.Process.Kill() // it has usually ended
		_ = cmd.Wait()
	})
	s := sandbox{limiter.NewClient(os.NewFile(uintptr(fds[0]), "owner's end")), orders, bufio.NewScanner(answers)}
	require.NoError(t, s.Ready())
	return s
}

// take reports whether the agent lived to answer.
func (s sandbox) take(kind string, amount int) bool {
	fmt.Fprintln(s.orders, kind, amount)
	return s.answers.Scan()
}

func inEachKernel(t *testing.T, test func(t *testing.T, sharesKernel bool)) {
	t.Run("shared kernel", func(t *testing.T) { test(t, true) })
	t.Run("own kernel", func(t *testing.T) { test(t, false) })
}

func TestAnAgentThatPassesTheCeilingEndsTheSandbox(t *testing.T) {
	inEachKernel(t, func(t *testing.T, sharesKernel bool) {
		memory := limiter.Memory{Threshold: 96 * mebibyte, Ceiling: 128 * mebibyte}
		s := start(t, limiter.Config{SharesKernel: sharesKernel, Memory: memory})
		require.True(t, s.take("memory", 16))
		usage, err := s.Usage()
		require.NoError(t, err)
		assert.Greater(t, usage.Workload, int64(16*mebibyte))
		assert.Zero(t, s.Kills())

		assert.False(t, s.take("memory", 1024))
		assert.ErrorIs(t, s.Cause(), provider.ErrOutOfMemory)
	})
}

func TestDataInSocketsCounts(t *testing.T) {
	s := start(t, limiter.Config{SharesKernel: true})
	require.True(t, s.take("sockets", 512))
	usage, err := s.Usage()
	require.NoError(t, err)
	assert.Greater(t, usage.Workload, int64(64*mebibyte))
}

func TestALowerLimitReachesAnIdleSandbox(t *testing.T) {
	s := start(t, limiter.Config{SharesKernel: true, Memory: limiter.Memory{Threshold: 1 << 30, Ceiling: 1 << 30}})
	require.True(t, s.take("memory", 64))
	_ = s.SetMemory(limiter.Memory{Threshold: 32 * mebibyte, Ceiling: 48 * mebibyte}) // it may end before it answers
	assert.ErrorIs(t, s.Cause(), provider.ErrOutOfMemory)
}

func TestTooManyTasksEndTheSandbox(t *testing.T) {
	inEachKernel(t, func(t *testing.T, sharesKernel bool) {
		s := start(t, limiter.Config{SharesKernel: sharesKernel, Tasks: 100})
		s.take("threads", 200)
		assert.ErrorIs(t, s.Cause(), provider.ErrLimit)
	})
}

package providertest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"strconv"
	"strings"
	"sync"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var execCases = []testCase{
	newCase("AnExitStatusIsAResult", exitStatus),
	newCase("ArgumentsArriveUnchanged", arguments),
	newCase("EnvironmentAndDirectory", environment),
	newCase("WhatCannotStartIsAnError", cannotStart),
	newCase("OutputIsWhole", func(e *env) { wholeOutput(e, nil) }),
	newCase("OutputIsWholeOnATerminal", func(e *env) {
		wholeOutput(e, &sandbox.WindowSize{Rows: 24, Cols: 80})
	}, provider.Terminals),
	newCase("CaptureKeepsHeadAndTail", hugeOutput),
	newCase("Input", input),
	newCase("TheCallersStreamsFail", streamFailures),
	newCase("TimeoutAndCancellation", timeouts),
	newCase("AStalledWriterIsGivenUpOn", stalledOutput),
	newCase("Concurrent", concurrent),
	newCase("ClockAndRandomnessAreReal", clockAndRandomness),
}

// exitStatus checks that a failing exit status is a result, and no error.
func exitStatus(e *env) {
	b := e.createDefault()
	for _, code := range []int{0, 1, 137, 255} {
		result := b.run(guest("exit", strconv.Itoa(code)))
		assert.Equal(e, sandbox.Exit{ExitCode: code}, result.Exit)
		assert.Equal(e, "out", string(result.Stdout))
		assert.Equal(e, "err", string(result.Stderr))
	}
}

// arguments checks that odd and long arguments reach a command unchanged.
func arguments(e *env) {
	args := []string{"", "two words", "$HOME; `id` *", "new\nline", "caf\xe9", "日本語", strings.Repeat("x", 100_000)}
	assert.Equal(e, fmt.Sprintf("%q", args), e.createDefault().output(guest(append([]string{"quote"}, args...)...)))
}

// environment checks a command's variables and working directory.
func environment(e *env) {
	e.Setenv("ONLY_ON_THE_HOST", "1")
	b := e.create(sandbox.Spec{Env: map[string]string{"A": "sandbox", "B": "sandbox", "EMPTY": ""}, Dir: "/made/for/us"})
	cmd := guest("env")
	cmd.Env = map[string]string{"B": "command=1"}
	variables := b.output(cmd)
	assert.Subset(e, strings.Split(variables, "\n"), []string{"A=sandbox", "B=command=1", "EMPTY="})
	assert.NotContains(e, variables, "ONLY_ON_THE_HOST")

	assert.Equal(e, "/made/for/us", b.output(guest("pwd")))
	b.write("sub/file", "relative")
	cmd = guest("cat", "file")
	cmd.Dir = "sub"
	assert.Equal(e, "relative", b.output(cmd))
}

// cannotStart checks the errors for a missing program, a file that is no program, and a missing directory.
func cannotStart(e *env) {
	b := e.createDefault()
	for _, name := range []string{"no-such-cmd", "/no/such-cmd"} {
		err := b.execError(sandbox.Cmd{Args: []string{name}})
		assert.ErrorIs(e, err, sandbox.ErrCommandNotFound)
		assert.ErrorContains(e, err, name)
	}
	b.write("/tmp/text", "not a program")
	for _, name := range []string{"/tmp/text", "/tmp"} {
		assert.ErrorIs(e, b.execError(sandbox.Cmd{Args: []string{name}}), sandbox.ErrNotExecutable)
	}
	cmd := guest("pwd")
	cmd.Dir = "/no/such/dir"
	err := b.execError(cmd)
	assert.ErrorIs(e, err, fs.ErrNotExist)
	assert.ErrorContains(e, err, cmd.Dir)
	assert.NotErrorIs(e, err, sandbox.ErrCommandNotFound)
}

// wholeOutput checks that no output is lost, even to a slow reader. The command runs on a terminal unless terminal
// is nil.
func wholeOutput(e *env, terminal *sandbox.WindowSize) {
	b := e.createDefault()
	var want strings.Builder
	for i := range 100_000 {
		fmt.Fprintln(&want, i+1)
	}
	want.WriteString("END")
	require.Equal(e, 588_898, want.Len())

	for round := range e.scaled(4, 200) {
		var got bytes.Buffer
		cmd := guest("seq", "100000")
		cmd.Terminal = terminal
		cmd.Stdout = writerFunc(func(p []byte) (int, error) {
			if round == 0 {
				time.Sleep(time.Duration(len(p)) * time.Microsecond)
			}
			return got.Write(p)
		})
		require.Zero(e, b.run(cmd).ExitCode)
		text := got.String()
		if terminal != nil {
			text = strings.ReplaceAll(text, "\r\n", "\n")
		}
		require.True(e, text == want.String(), "round %d: %d bytes, ending %q", round, len(text), text[max(0, len(text)-20):])
	}
}

// hugeOutput checks that captured output keeps its start and its end, and that streamed output is whole.
func hugeOutput(e *env) {
	b := e.createDefault()
	size := e.scaled(32<<20, 2_000_000_000)
	cmd := guest("flood", strconv.Itoa(size))
	result := b.run(cmd)
	assert.Equal(e, 3, result.ExitCode)
	require.Len(e, result.Stdout, 1<<20)
	assert.Equal(e, "HEAD", string(result.Stdout[:4]))
	assert.Equal(e, "TAIL", string(result.Stdout[1<<20-4:]))
	assert.EqualValues(e, size+8-1<<20, result.StdoutDropped)

	streamed := 0
	cmd.Stdout = writerFunc(func(p []byte) (int, error) {
		if streamed == 0 {
			time.Sleep(200 * time.Millisecond)
		}
		streamed += len(p)
		return len(p), nil
	})
	result = b.run(cmd)
	assert.Equal(e, size+8, streamed)
	assert.Zero(e, result.StdoutDropped)
}

// input checks standard input that is empty, binary, large, unread or never closed.
func input(e *env) {
	b := e.createDefault()
	with := func(cmd sandbox.Cmd, stdin io.Reader) sandbox.Cmd {
		cmd.Stdin = stdin
		return cmd
	}
	neverCloses, w := io.Pipe()
	defer w.Close()
	assert.Equal(e, "hi", b.output(with(guest("echo", "hi"), neverCloses)))
	assert.Empty(e, b.output(guest("cat")))
	assert.Equal(e, "\x00\xff\r", b.output(with(guest("cat"), strings.NewReader("\x00\xff\r"))))

	large := bytes.Repeat([]byte("x"), e.scaled(8<<20, 64<<20))
	assert.Equal(e, strconv.Itoa(len(large)), b.output(with(guest("count"), bytes.NewReader(large))))
	assert.Equal(e, "x", b.output(with(guest("first"), bytes.NewReader(large))))
}

// streamFailures checks that Exec returns the error of the caller's writer or reader.
func streamFailures(e *env) {
	b := e.createDefault()
	broken := errors.New("broken")
	cmd := guest("hang", "sleep")
	cmd.Stdout = writerFunc(func([]byte) (int, error) { return 0, broken })
	assert.ErrorIs(e, b.execError(cmd), broken)

	cmd = guest("count")
	cmd.Stdin = io.MultiReader(strings.NewReader("a part"), iotest.ErrReader(broken))
	result, err := b.Exec(e.ctx, cmd)
	assert.ErrorIs(e, err, broken)
	assert.Empty(e, result.Stdout, "a part of the input passed for the whole")
}

// runUntilOutput runs a command with longer and longer timeouts until the command has printed something or has ended
// by itself, so that a slow machine is not taken for a fault.
func (b testSandbox) runUntilOutput(cmd sandbox.Cmd) sandbox.Result {
	for cmd.Timeout = 300 * time.Millisecond; ; cmd.Timeout *= 3 {
		if result := b.run(cmd); len(result.Stdout) > 0 || !result.TimedOut {
			return result
		}
	}
}

// timeouts checks that a timeout or a cancellation kills a command, whatever the command is doing, and no other
// command.
func timeouts(e *env) {
	b := e.createDefault()
	unrelated, _ := b.startAndAwait(sandbox.Cmd{Args: guest("hang", "read").Args, OpenStdin: true})
	killed := provider.Killed(sandbox.SIGKILL)
	for _, how := range []string{"spin", "sleep", "read"} {
		cmd := guest("hang", how)
		cmd.OpenStdin = true
		result := b.runUntilOutput(cmd)
		assert.Equal(e, sandbox.Exit{ExitCode: killed.ExitCode, Signal: killed.Signal, TimedOut: true}, result.Exit, how)
		assert.Equal(e, "start\n", string(result.Stdout))

		ctx, cancel := context.WithCancel(e.ctx)
		cmd.Stdout = writerFunc(func(p []byte) (int, error) {
			cancel()
			return len(p), nil
		})
		result, err := b.Exec(ctx, cmd)
		assert.ErrorIs(e, err, context.Canceled)
		assert.Equal(e, killed, result.Exit, how)
	}
	require.NoError(e, unrelated.Input(e.ctx, []byte("x")))
	assert.Zero(e, b.wait(unrelated).Exit)
}

// concurrent checks that concurrent commands and writes do not mix.
func concurrent(e *env) {
	b := e.createDefault()
	var all sync.WaitGroup
	for i := range 16 {
		all.Go(func() {
			path := fmt.Sprint("/tmp/", i)
			assert.NoError(e, b.files.WriteFile(e.ctx, path, []byte(path), 0))
			result, err := b.Exec(e.ctx, guest("cat", path))
			assert.NoError(e, err)
			assert.Equal(e, path, string(result.Stdout))
		})
	}
	all.Wait()
}

// clockAndRandomness checks that a guest has the real time, and random numbers of its own.
func clockAndRandomness(e *env) {
	b := e.createDefault()
	before := time.Now().Unix()
	now, err := strconv.ParseInt(b.output(guest("now")), 10, 64)
	require.NoError(e, err)
	assert.True(e, before-2 <= now && now <= time.Now().Unix()+2, "the guest's clock says %d at %d", now, before)
	assert.NotEqual(e, b.output(guest("random")), e.createDefault().output(guest("random")))
}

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
	needing("AnExitStatusIsAResult", exitStatus),
	needing("ArgumentsArriveUnchanged", arguments),
	needing("EnvironmentAndDirectory", environment),
	needing("WhatCannotStartIsAnError", cannotStart),
	needing("OutputIsWhole", func(e *env) { wholeOutput(e, nil) }),
	needing("OutputIsWholeOnATerminal", func(e *env) { wholeOutput(e, &sandbox.WindowSize{Rows: 24, Cols: 80}) }, provider.Terminals),
	needing("CaptureKeepsHeadAndTail", hugeOutput),
	needing("Input", input),
	needing("TheCallersStreamsFail", streamFailures),
	needing("TimeoutAndCancellation", timeouts),
	needing("AStalledWriterIsGivenUpOn", stalledReader),
	needing("Concurrent", concurrent),
	needing("ClockAndRandomnessAreReal", clockAndRandomness),
}

func exitStatus(e *env) {
	b := e.plain()
	for _, code := range []int{0, 1, 137, 255} {
		result := b.run(guest("exit", strconv.Itoa(code)))
		assert.Equal(e, sandbox.Exit{ExitCode: code}, result.Exit)
		assert.Equal(e, "out", string(result.Stdout))
		assert.Equal(e, "err", string(result.Stderr))
	}
}

func arguments(e *env) {
	args := []string{"", "two words", "$HOME; `id` *", "new\nline", "caf\xe9", "日本語", strings.Repeat("x", 100_000)}
	assert.Equal(e, fmt.Sprintf("%q", args), e.plain().output(guest(append([]string{"quote"}, args...)...)))
}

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

func cannotStart(e *env) {
	b := e.plain()
	for _, name := range []string{"no-such-cmd", "/no/such-cmd"} {
		err := b.refusal(sandbox.Cmd{Args: []string{name}})
		assert.ErrorIs(e, err, sandbox.ErrCommandNotFound)
		assert.ErrorContains(e, err, name)
	}
	b.write("/tmp/text", "not a program")
	for _, name := range []string{"/tmp/text", "/tmp"} {
		assert.ErrorIs(e, b.refusal(sandbox.Cmd{Args: []string{name}}), sandbox.ErrNotExecutable)
	}
	cmd := guest("pwd")
	cmd.Dir = "/no/such/dir"
	err := b.refusal(cmd)
	assert.ErrorIs(e, err, fs.ErrNotExist)
	assert.ErrorContains(e, err, cmd.Dir)
	assert.NotErrorIs(e, err, sandbox.ErrCommandNotFound)
}

func wholeOutput(e *env, terminal *sandbox.WindowSize) {
	b := e.plain()
	var want strings.Builder
	for i := range 100_000 {
		fmt.Fprintln(&want, i+1)
	}
	want.WriteString("END")
	require.Equal(e, 588_898, want.Len())

	for round := range e.scaled(4, 200) {
		var got bytes.Buffer
		cmd := guest("seq", "100000")
		cmd.Terminal, cmd.Stdout = terminal, writerFunc(func(p []byte) (int, error) {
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

func hugeOutput(e *env) {
	b := e.plain()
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

func input(e *env) {
	b := e.plain()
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

func streamFailures(e *env) {
	b := e.plain()
	broken := errors.New("broken")
	cmd := guest("hang", "sleep")
	cmd.Stdout = writerFunc(func([]byte) (int, error) { return 0, broken })
	assert.ErrorIs(e, b.refusal(cmd), broken)

	cmd = guest("count")
	cmd.Stdin = io.MultiReader(strings.NewReader("a part"), iotest.ErrReader(broken))
	result, err := b.Exec(e.ctx, cmd)
	assert.ErrorIs(e, err, broken)
	assert.Empty(e, result.Stdout, "a part of the input passed for the whole")
}

// untilItSpeaks repeats a command with longer timeouts until it got as far as
// its first output, so that a slow machine is not taken for a fault.
func (b box) untilItSpeaks(cmd sandbox.Cmd) sandbox.Result {
	for cmd.Timeout = 300 * time.Millisecond; ; cmd.Timeout *= 3 {
		if result := b.run(cmd); len(result.Stdout) > 0 || !result.TimedOut {
			return result
		}
	}
}

func timeouts(e *env) {
	b := e.plain()
	bystander, _ := b.started(sandbox.Cmd{Args: guest("hang", "read").Args, OpenStdin: true})
	killed := provider.Killed(sandbox.SIGKILL)
	for _, how := range []string{"spin", "sleep", "read"} {
		cmd := guest("hang", how)
		cmd.OpenStdin = true
		result := b.untilItSpeaks(cmd)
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
	require.NoError(e, bystander.Input(e.ctx, []byte("x")))
	assert.Zero(e, b.wait(bystander).Exit)
}

func concurrent(e *env) {
	b := e.plain()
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

func clockAndRandomness(e *env) {
	b := e.plain()
	before := time.Now().Unix()
	now, err := strconv.ParseInt(b.output(guest("now")), 10, 64)
	require.NoError(e, err)
	assert.True(e, before-2 <= now && now <= time.Now().Unix()+2, "the guest's clock says %d at %d", now, before)
	assert.NotEqual(e, b.output(guest("random")), e.plain().output(guest("random")))
}

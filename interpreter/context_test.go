package interpreter_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/interpreter"
)

const spin = "print('started')\nwhile True: pass"

func TestContexts(t *testing.T) {
	t.Parallel()
	cfg := exampletest.Config(t)
	cfg.Decide = func(_ context.Context, _ sandbox.Listing, action audit.Action) error {
		if slices.Contains(action.Args, "kept = 'forbidden'") {
			return errors.New("not that")
		}
		return nil
	}
	m := open(t, cfg)
	sb := create(t, m, sandbox.Spec{})
	py := start(t, sb, interpreter.Options{Name: "main", Dir: "..", User: "root", Env: map[string]string{"A": "b"}})
	py.run(t, "kept = 42")

	t.Run("found again", func(t *testing.T) {
		all, err := interpreter.List(t.Context(), sb)
		require.NoError(t, err)
		assert.Equal(t, []interpreter.Info{{ID: "main", Language: interpreter.Python, Dir: "/home"}}, all)
		assert.Equal(t, "42", reopen(t, sb, "main").value(t, "kept"))
		_, err = interpreter.Open(t.Context(), sb, "other")
		assert.ErrorIs(t, err, sandbox.ErrNotFound)
	})

	t.Run("bad input", func(t *testing.T) {
		for want, opts := range map[error]interpreter.Options{
			sandbox.ErrExists: {Name: "main"}, errors.ErrUnsupported: {Language: "r"}, sandbox.ErrInvalid: {Name: "a/b"},
			fs.ErrNotExist: {Dir: "missing"}, sandbox.ErrUnknownUser: {User: "missing"},
			sandbox.ErrCommandNotFound: {Env: map[string]string{"PATH": "/missing"}},
		} {
			_, err := interpreter.Start(t.Context(), sb, opts)
			assert.ErrorIs(t, err, want)
		}
		_, err := interpreter.Start(t.Context(), sb, interpreter.Options{Env: map[string]string{"PYTHONHASHSEED": "wrong"}})
		assert.ErrorContains(t, err, "PYTHONHASHSEED", "a kernel's last words are passed on")
		for code, want := range map[string]error{
			"\x00": sandbox.ErrInvalid, "\xff": sandbox.ErrInvalid, strings.Repeat("#", 1<<20): sandbox.ErrLimit,
		} {
			_, err := py.Run(t.Context(), code, interpreter.RunOptions{})
			assert.ErrorIs(t, err, want)
		}
		_, err = py.Run(t.Context(), "1", interpreter.RunOptions{Env: map[string]string{"A=": ""}})
		assert.ErrorIs(t, err, sandbox.ErrInvalid)
		_, err = py.Run(t.Context(), "1", interpreter.RunOptions{Env: map[string]string{"A": strings.Repeat("x", 64<<10)}})
		assert.ErrorIs(t, err, sandbox.ErrLimit)
		_, err = interpreter.Start(t.Context(), sb, interpreter.Options{Name: strings.Repeat("x", 129)})
		assert.ErrorIs(t, err, sandbox.ErrInvalid)
		processes, err := sb.Processes(t.Context())
		require.NoError(t, err)
		assert.Len(t, processes, 1, "nothing is left")
	})

	t.Run("gate and log", func(t *testing.T) {
		_, err := py.Run(t.Context(), "kept = 'forbidden'", interpreter.RunOptions{})
		assert.ErrorIs(t, err, sandbox.ErrRefused)
		assert.Equal(t, "42", py.value(t, "kept # for the record"))
		logs, err := m.Audit()
		require.NoError(t, err)
		var bundle strings.Builder
		require.NoError(t, logs.Export(t.Context(), sb.Info().Log, &bundle))
		assert.Contains(t, bundle.String(), `["true","python","main","kept # for the record"]`)
	})

	t.Run("cells queue", func(t *testing.T) {
		var all sync.WaitGroup
		for n := range 6 {
			other := reopen(t, sb, "main")
			all.Go(func() {
				run, err := other.Run(t.Context(),
					fmt.Sprintf("import time\nfor _ in range(5): print(%d, end=''); time.sleep(0.001)", n), interpreter.RunOptions{})
				assert.NoError(t, err)
				assert.Equal(t, strings.Repeat(fmt.Sprint(n), 5), run.Stdout)
			})
		}
		all.Wait()
	})

	t.Run("interrupt, and giving up in the queue", func(t *testing.T) {
		ended := py.begin(t.Context(), t, spin)
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := py.Run(ctx, "kept = 0", interpreter.RunOptions{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.Empty(t, ended, "the running cell is not disturbed")
		require.NoError(t, reopen(t, sb, "main").Interrupt(t.Context()))
		got := <-ended
		require.NoError(t, got.err)
		assert.Equal(t, "KeyboardInterrupt", got.Error.Name)
		assert.Equal(t, "42", py.value(t, "kept"))
	})

	t.Run("timeouts, however early", func(t *testing.T) {
		for timeout := time.Nanosecond; timeout < time.Second; timeout *= 8 {
			_, err := py.Run(t.Context(), spin, interpreter.RunOptions{Timeout: timeout})
			require.ErrorIs(t, err, context.DeadlineExceeded)
			require.Equal(t, "42", py.value(t, "kept"))
		}
	})

	t.Run("restart", func(t *testing.T) {
		ended := py.begin(t.Context(), t, "import subprocess; subprocess.Popen(['sleep', '1000'])\n"+spin)
		require.NoError(t, reopen(t, sb, "main").Restart(t.Context()))
		assert.ErrorIs(t, (<-ended).err, interpreter.ErrRestarted)
		assert.False(t, isRunning(t, sb, "sleep 1000"))
		run := py.run(t, "import os; 'kept' in dir(), os.getcwd(), os.getuid(), os.environ['A']")
		assert.Equal(t, []any{1, "(False, '/home', 0, 'b')"}, []any{run.Count, mainText(run)})
	})

	t.Run("close", func(t *testing.T) {
		ended := py.begin(t.Context(), t, spin)
		require.NoError(t, py.Close(t.Context()))
		require.NoError(t, py.Close(t.Context()))
		assert.ErrorIs(t, (<-ended).err, sandbox.ErrNotFound)
		_, err := py.Run(t.Context(), "1", interpreter.RunOptions{})
		assert.ErrorIs(t, err, sandbox.ErrNotFound)
		all, err := interpreter.List(t.Context(), sb)
		require.NoError(t, err)
		assert.Empty(t, all)
	})
}

func TestLostKernels(t *testing.T) {
	t.Parallel()
	sb := create(t, open(t, exampletest.Config(t)), sandbox.Spec{Limits: sandbox.Limits{Memory: 192 << 20}})
	py := start(t, sb, interpreter.Options{})
	assertLost := func(t *testing.T, err error, cause string) {
		assert.ErrorIs(t, err, interpreter.ErrRestarted)
		assert.ErrorContains(t, err, cause)
		assert.Equal(t, 1, py.run(t, "").Count)
	}

	for cause, code := range map[string]string{
		"exited with status 3": "import os; os._exit(3)",
		"killed by":            "import ctypes; ctypes.string_at(0)",
		"out of memory":        "import time\nhoard = []\nwhile True: hoard.append(b'x' * (4 << 20)); time.sleep(0.01)",
		"message is longer":    "display.__self__._channel.send('result', {'text': 'x' * (17 << 20)})",
	} {
		t.Run(cause, func(t *testing.T) {
			run, err := py.Run(t.Context(), "print('last words')\n"+code, interpreter.RunOptions{})
			assert.Equal(t, "last words\n", run.Stdout)
			assertLost(t, err, cause)
		})
	}

	t.Run("between cells", func(t *testing.T) {
		_, err := sb.Exec(t.Context(),
			sandbox.Cmd{Args: []string{"sh", "-c", "kill -9 " + py.value(t, "import os; os.getpid()")}})
		require.NoError(t, err)
		_, err = reopen(t, sb, py.Info().ID).Run(t.Context(), "1", interpreter.RunOptions{})
		assertLost(t, err, "the cell did not start")
	})

	t.Run("not for a slow callback", func(t *testing.T) {
		t.Parallel()
		other := start(t, sb, interpreter.Options{})
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		_, err := other.Run(ctx, "kept = 42\ntry:\n    while True: display(1)\nfinally:\n    for _ in range(200): display(2)",
			interpreter.RunOptions{
				OnResult: func(interpreter.Result) { cancel(); time.Sleep(50 * time.Millisecond) },
			})
		require.ErrorIs(t, err, context.Canceled)
		assert.Equal(t, "42", other.value(t, "kept"))
	})

	t.Run("deaf to interrupts", func(t *testing.T) {
		t.Parallel()
		ended := py.begin(t.Context(), t,
			"import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\nprint('started')\ntime.sleep(1000)")
		assert.ErrorIs(t, py.Interrupt(t.Context()), interpreter.ErrRestarted)
		assertLost(t, (<-ended).err, "did not stop")
	})
}

func TestACellIsDeclaredAsItsUser(t *testing.T) {
	t.Parallel()
	cfg, users := exampletest.Config(t), make(chan string, 3)
	cfg.Decide = func(_ context.Context, _ sandbox.Listing, action audit.Action) error {
		if slices.Contains(action.Args, "'who'") {
			users <- action.User
		}
		return nil
	}
	sb := create(t, open(t, cfg), sandbox.Spec{})
	py := start(t, sb, interpreter.Options{Name: "main", User: "root"})
	py.run(t, "'who'")
	reopen(t, sb, "main").run(t, "'who'")
	assert.Equal(t, []string{"root", "root"}, []string{<-users, <-users})

	require.NoError(t, py.Close(t.Context()))
	start(t, sb, interpreter.Options{Name: "main"})
	_, err := py.Run(t.Context(), "'who'", interpreter.RunOptions{})
	assert.ErrorIs(t, err, sandbox.ErrNotFound, "the name has gone to another user's context")
}

func TestATimeoutHoldsWhileAKernelReadsSlowly(t *testing.T) {
	t.Parallel()
	py := start(t, create(t, open(t, exampletest.Config(t)), sandbox.Spec{}), interpreter.Options{})
	py.run(t, `import os, threading, time
channel = display.__self__._channel
source, (slow, sink), marker = os.dup(channel._input), os.pipe(), channel._marker
time.sleep(0.2)
os.dup2(slow, channel._input)
def trickle():
    while channel._marker == marker: time.sleep(0.01)  # a read of the old pipe is under way
    while data := os.read(source, 32768):
        os.write(sink, data)
        time.sleep(len(data) / 32768)
threading.Thread(target=trickle).start()`)
	began := time.Now()
	// That is 3 MB in JSON, which the kernel would take in over a minute.
	_, err := py.Run(t.Context(), "#"+strings.Repeat("\x01", 500<<10), interpreter.RunOptions{Timeout: 2 * time.Second})
	assert.ErrorIs(t, err, interpreter.ErrRestarted)
	assert.NotContains(t, fmt.Sprint(err), "did not start")
	assert.Less(t, time.Since(began), 30*time.Second)
}

package interpreter_test

import (
	"context"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/interpreter"
)

func open(t testing.TB, cfg sandbox.Config) *sandbox.Manager {
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

func create(t testing.TB, m *sandbox.Manager, spec sandbox.Spec) sandbox.Sandbox {
	spec.Image, spec.User, spec.Dir = testenv.DirImage(t, "interpreter"), "user", "/home/user"
	sb, err := m.Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

type notebook struct{ *interpreter.Context }

func start(t testing.TB, sb sandbox.Sandbox, opts interpreter.Options) notebook {
	c, err := interpreter.Start(t.Context(), sb, opts)
	require.NoError(t, err)
	return notebook{c}
}

func reopen(t *testing.T, sb sandbox.Sandbox, id string) notebook {
	c, err := interpreter.Open(t.Context(), sb, id)
	require.NoError(t, err)
	return notebook{c}
}

func (n notebook) run(t testing.TB, code string) interpreter.Execution {
	t.Helper()
	run, err := n.Run(t.Context(), code, interpreter.RunOptions{})
	require.NoError(t, err, "%.200s\n%s%s", code, run.Stdout, run.Stderr)
	return run
}

// value is the text of the cell's last expression, if it has one.
func (n notebook) value(t testing.TB, code string) string {
	t.Helper()
	run := n.run(t, code)
	require.Nil(t, run.Error, "%+v", run)
	return mainText(run)
}

func mainText(run interpreter.Execution) string {
	for _, result := range run.Results {
		if result.IsMain {
			return result.Text
		}
	}
	return ""
}

type outcome struct {
	interpreter.Execution
	err error
}

// begin returns once the cell has printed "started".
func (n notebook) begin(ctx context.Context, t *testing.T, code string) <-chan outcome {
	t.Helper()
	started, ended := make(chan struct{}), make(chan outcome, 1)
	tell := sync.OnceFunc(func() { close(started) })
	go func() {
		run, err := n.Run(ctx, code, interpreter.RunOptions{OnOutput: func(o interpreter.Output) {
			if strings.Contains(o.Text, "started") {
				tell()
			}
		}})
		ended <- outcome{run, err}
	}()
	select {
	case <-started:
	case early := <-ended:
		require.FailNow(t, "the cell ended too soon", "%+v %v", early.Execution, early.err)
	}
	return ended
}

// assertInterruptible checks that the cell stops when its context ends, and that the variable kept stays 42.
func (n notebook) assertInterruptible(t *testing.T, code string) *interpreter.Error {
	t.Helper()
	ctx, cancel := context.WithCancel(t.Context())
	ended := n.begin(ctx, t, code)
	cancel()
	got := <-ended
	require.ErrorIs(t, got.err, context.Canceled)
	require.NotErrorIs(t, got.err, interpreter.ErrRestarted, "%s\n%s", code, got.Stderr)
	require.NotNil(t, got.Error)
	next := n.run(t, "kept")
	assert.Equal(t, "42", mainText(next))
	assert.Empty(t, next.Stdout+next.Stderr)
	return got.Error
}

func isRunning(t *testing.T, sb sandbox.Sandbox, commandLine string) bool {
	result, err := sb.Exec(t.Context(), sandbox.Cmd{Args: []string{"pgrep", "-xf", commandLine}})
	require.NoError(t, err)
	return result.ExitCode == 0
}

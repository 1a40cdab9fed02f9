package interpreter_test

import (
	"encoding/json"
	"errors"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/interpreter"
)

// replay starts a process that has a kernel's label, and goes through a transcript's steps.
func replay(t *testing.T, sb sandbox.Sandbox, label string, steps []byte) {
	script, err := os.ReadFile("testdata/replay.py")
	require.NoError(t, err)
	p, err := sb.Start(t.Context(),
		sandbox.Cmd{Args: []string{"python3", "-c", string(script), string(steps)}, Label: label, OpenStdin: true})
	require.NoError(t, err)
	p.Detach()
}

// The transcripts in testdata/v1 are of real kernels, as memory snapshots hold them, and must never be regenerated.
func resumeV1(t *testing.T, sb sandbox.Sandbox, language interpreter.Language) notebook {
	text, err := os.ReadFile("testdata/v1/" + string(language) + ".json")
	require.NoError(t, err)
	var transcript struct {
		Label string
		Steps json.RawMessage
	}
	require.NoError(t, json.Unmarshal(text, &transcript))
	replay(t, sb, transcript.Label, transcript.Steps)
	n := reopen(t, sb, string(language))
	assert.Equal(t, interpreter.Info{ID: string(language), Language: language, Dir: "/tmp"}, n.Info())
	return n
}

func TestKernelsOfOtherReleases(t *testing.T) {
	t.Parallel()
	sb := create(t, open(t, exampletest.Config(t)), sandbox.Spec{})
	withEnv := interpreter.RunOptions{Env: map[string]string{"B": "cell"}}
	assertInterrupted := func(t *testing.T, n notebook, code, name string) {
		ended := n.begin(t.Context(), t, code)
		require.NoError(t, n.Interrupt(t.Context()))
		got := <-ended
		require.NoError(t, got.err)
		assert.Equal(t, name, got.Error.Name)
	}

	t.Run("version 1 of Python", func(t *testing.T) {
		py := resumeV1(t, sb, interpreter.Python)
		run, err := py.Run(t.Context(), `import os, sys, pandas
print(os.environ["B"]); print("é", file=sys.stderr)
class Rich:
    def __repr__(self): return "rich"
    def _repr_mimebundle_(self, **_): return {
        "text/html": "html", "text/markdown": "markdown", "image/svg+xml": "svg", "text/latex": "latex",
        "image/png": b"png", "image/jpeg": b"jpeg", "application/pdf": b"pdf", "application/json": {"a": 1}}
display(Rich())
pandas.DataFrame({"n": [1]})`, withEnv)
		require.NoError(t, err, run.Stderr)
		assert.Equal(t, []any{1, "cell\n", "é\n"}, []any{run.Count, run.Stdout, run.Stderr})
		require.Len(t, run.Results, 2)
		assert.Equal(t, interpreter.Result{
			Text: "rich", HTML: "html", Markdown: "markdown", SVG: "svg", LaTeX: "latex",
			PNG: []byte("png"), JPEG: []byte("jpeg"), PDF: []byte("pdf"), JSON: json.RawMessage(`{"a": 1}`),
		}, run.Results[0])
		assert.Equal(t, &interpreter.Table{Columns: []string{"n"}, Rows: [][]any{{json.Number("1")}}, TotalRows: 1},
			run.Results[1].Table)
		assert.Len(t, py.value(t, "'x' * 4000"), 4002, "it comes in two frames")
		failure := py.run(t, "1 / 0").Error
		assert.EqualError(t, failure, "ZeroDivisionError: division by zero")
		assert.Contains(t, failure.Traceback, "<cell-3>")
		assertInterrupted(t, py, spin, "KeyboardInterrupt")
	})

	t.Run("version 1 of JavaScript", func(t *testing.T) {
		js := resumeV1(t, sb, interpreter.JavaScript)
		run, err := js.Run(t.Context(), "console.log(process.env.B); 6 * 7", withEnv)
		require.NoError(t, err, run.Stderr)
		assert.Equal(t, []any{1, "cell\n", "42"}, []any{run.Count, run.Stdout, mainText(run)})
		assertInterrupted(t, js, "console.log('started'); for (;;);", "Interrupted")
	})

	t.Run("a later one is listed, and left alone", func(t *testing.T) {
		const label = `interpreter:{"v":2,"id":"later","language":"r","env":["A=b"]}`
		replay(t, sb, label, []byte("[]"))
		all, err := interpreter.List(t.Context(), sb)
		require.NoError(t, err)
		assert.Contains(t, all, interpreter.Info{ID: "later", Language: "r"})
		_, openErr := interpreter.Open(t.Context(), sb, "later")
		_, startErr := interpreter.Start(t.Context(), sb, interpreter.Options{Name: "later"})
		for _, err := range []error{openErr, startErr} {
			require.ErrorIs(t, err, errors.ErrUnsupported)
			assert.ErrorContains(t, err, "has version 2, and this release speaks up to 1; upgrade")
		}
		processes, err := sb.Processes(t.Context())
		require.NoError(t, err)
		assert.Equal(t, label, processes[len(processes)-1].Label)
	})
}

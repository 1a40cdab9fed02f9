package interpreter_test

import (
	"bytes"
	"encoding/json"
	"image/png"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/interpreter"
)

func TestPython(t *testing.T) {
	t.Parallel()
	sb := create(t, open(t, exampletest.Config(t)), sandbox.Spec{})
	// the kernel needs the real one
	require.NoError(t, sb.Files().WriteFile(t.Context(), "queue.py", []byte("WHOSE = 'mine'"), 0))
	require.NoError(t, sb.Files().WriteFile(t.Context(), "local.py", []byte("WHOSE = 'mine'"), 0))
	py := start(t, sb, interpreter.Options{Env: map[string]string{"LASTING": "context"}})
	require.Equal(t, 1, py.run(t, "kept = 42").Count)

	t.Run("values", func(t *testing.T) {
		for code, want := range map[string]string{
			"":              "",
			"kept + 1":      "43",
			"kept; # quiet": "",
			"import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 3))\nawait task": "3",
			"None":                                   "",
			"\ufeffa = 'é'\r\na":                     "'é'",
			"__name__":                               "'__main__'",
			"import local; local.WHOSE":              "'mine'",
			"def f(x: int): pass\nf.__annotations__": "{'x': <class 'int'>}",
			"import asyncio\nb = await asyncio.sleep(0, 5)\nawait asyncio.sleep(0, b)": "5",
			"import asyncio\nasyncio.run(asyncio.sleep(0, 6))":                         "6",
			"import pickle\nclass P: n = 7\npickle.loads(pickle.dumps(P())).n":         "7",
			"'''\n!not a command\n'''":                                                 `'\n!not a command\n'`,
			"(9\n% 5)":                                                                 "4",
			"import os; 'SANDBOX_KERNEL' in os.environ":                                "False",
			"len('" + strings.Repeat("é", 200_000) + "')":                              "200000",
			"import multiprocessing as mp\ndef sq(n): return n*n\nwith mp.Pool(2) as p: r = p.map(sq, [2, 3])\nr": "[4, 9]",
		} {
			assert.Equal(t, want, py.value(t, code), "%.80s", code)
		}
	})

	t.Run("output", func(t *testing.T) {
		run := py.run(t, `import ctypes, os, subprocess, sys
print("python"); print("warning", file=sys.stderr)
subprocess.run("echo child; echo complaint >&2", shell=True)
ctypes.CDLL(None).puts(b"c")
if os.fork() == 0: display("forked")
else: os.wait(); os.write(1, b"\xff\0" + b"A" * 26 + b"3done\n\0")`)
		assert.Equal(t, "python\nchild\nc\n'forked'\n\uFFFD\x00"+strings.Repeat("A", 26)+"3done\n\x00", run.Stdout)
		assert.Equal(t, "warning\ncomplaint\n", run.Stderr)
	})

	t.Run("too much", func(t *testing.T) {
		var streamed, shown int
		run, err := py.Run(t.Context(),
			"print('<' + '€' * 1_000_000 + '>', end='')\nfor i in range(300): display(i)\n'x' * 10**6", interpreter.RunOptions{
				OnOutput: func(o interpreter.Output) { streamed += len(o.Text) }, OnResult: func(interpreter.Result) { shown++ },
			})
		require.NoError(t, err)
		assert.Equal(t, []int{3_000_002, 301, 257, 44}, []int{streamed, shown, len(run.Results), run.ResultsDropped})
		assert.Equal(t, "<>", strings.ReplaceAll(run.Stdout, "€", ""))
		assert.EqualValues(t, streamed-len(run.Stdout), run.StdoutDropped)
		assert.LessOrEqual(t, len(run.Stdout), 1<<20)
		assert.Contains(t, mainText(run), "[737858 characters left out]")
	})

	t.Run("magics without IPython", func(t *testing.T) {
		py := start(t, sb, interpreter.Options{})
		py.run(t, "import sys; sys.modules['IPython'] = None")
		run := py.run(t,
			"%matplotlib inline\n%cd /tmp\nfor _ in 1, 2:\n    !pwd\n!echo \"it's\" '(' ; exit 3\nprint((9\n% 5))\n%cd")
		assert.Equal(t, []any{"/tmp\n/tmp\nit's (\n4\n", "[exit status 3]\n"}, []any{run.Stdout, run.Stderr}, "%+v",
			run.Error)
		assert.Equal(t, "a\nb\n", py.run(t, "%%bash\necho a\necho b").Stdout)
		assert.Contains(t, py.run(t, "%timeit 1").Error.Value, "%timeit needs IPython")
		require.NoError(t, sb.Files().WriteFile(t.Context(), "pip.py", []byte("import sys; print(sys.argv[1:])"), 0))
		assert.Equal(t, "['install', 'a b']\n", py.run(t, "%pip install 'a b'").Stdout)
	})

	t.Run("errors", func(t *testing.T) {
		py.run(t, "def divide(n):\n    return 1 / n")
		failure := py.run(t, "try:\n    divide(0)\nexcept Exception as e:\n    raise ValueError('no good') from e").Error
		assert.EqualError(t, failure, "ValueError: no good")
		assert.Regexp(t,
			`(?s)line 2, in divide\n    return 1 / n.*ZeroDivisionError.*line 4, in <module>\n    raise ValueError`,
			failure.Traceback)
		for code, name := range map[string]string{
			"input('name? ')": "EOFError", "1 +* 2": "SyntaxError", "raise SystemExit(3)": "SystemExit", "return": "SyntaxError",
			"import asyncio\nawait asyncio.sleep(0)\n{}[0]": "KeyError",
			"class R:\n    def __repr__(self): 1 / 0\nR()":  "ZeroDivisionError",
			"def deep(): deep()\ndeep()":                    "RecursionError",
			"raise OSError('\\ud800' + 'x' * 10**7)":        "OSError",
		} {
			failure := py.run(t, code).Error
			require.NotNil(t, failure, code)
			assert.Equal(t, name, failure.Name)
			assert.Contains(t, failure.Traceback, `File "<cell-`)
			assert.NotRegexp(t, `kernel|\.py"|<string>`, failure.Traceback)
		}
	})

	t.Run("variables of one cell", func(t *testing.T) {
		const code = "import os; os.environ['LASTING'], os.getenv('BRIEF')"
		run, err := py.Run(t.Context(), code,
			interpreter.RunOptions{Env: map[string]string{"LASTING": "cell", "BRIEF": "b", "PATH": "/none"}})
		require.NoError(t, err)
		assert.Equal(t, "('cell', 'b')", mainText(run))
		assert.Equal(t, "('context', None)", py.value(t, code))
	})

	t.Run("rich forms", func(t *testing.T) {
		run := py.run(t, `class Rich:
    def __repr__(self): return "rich"
    def _repr_html_(self): return "<b>", {}
    def _repr_markdown_(self): return None
    def _repr_latex_(self): raise OSError("broken")
    def _repr_jpeg_(self): return b"\xff\xd8"
    def _repr_pdf_(self): return bytes(12 << 20)
    def _repr_mimebundle_(self, **_): return {"image/svg+xml": "<svg/>"}
display(Rich(), [float("nan")])
{"a": [1]}`)
		assert.Equal(t, []interpreter.Result{
			{Text: "rich", HTML: "<b>", SVG: "<svg/>", JPEG: []byte{0xff, 0xd8}},
			{Text: "[nan]"},
			{IsMain: true, Text: "{'a': [1]}", JSON: json.RawMessage(`{"a": [1]}`)},
		}, run.Results)
		assert.Regexp(t, `_repr_latex_ failed.*broken.*\n.*pdf is left out`, run.Stderr)
	})

	t.Run("interrupts", func(t *testing.T) {
		py.run(t, "import asyncio, os, re, subprocess, time\nserver = subprocess.Popen(['sleep', '1001'])")
		for _, code := range []string{
			"print('started')\nwhile True: pass",
			"print('started')\ntime.sleep(1000)",
			"print('started')\nre.match('(a*)*b', 'a' * 99)",
			"while True: print('started' * 1000)",
			"while True: print('started'); display('x' * 100_000)",
			"print('started')\nawait asyncio.sleep(1000)",
			"await asyncio.sleep(0)\nprint('started')\nwhile True: pass",
			"subprocess.run('echo started; sleep 1000; :', shell=True)",
			"while True: os.system('echo started; exec sleep 1000')",
		} {
			failure := py.assertInterruptible(t, code)
			assert.Equal(t, "KeyboardInterrupt", failure.Name, code)
			assert.Regexp(t, `^Traceback.*\n  File "<cell-`, failure.Traceback, code)
			assert.NotContains(t, failure.Traceback, "kernel", code)
		}
		assert.Eventually(t, func() bool { return !isRunning(t, sb, "sleep 1000") }, time.Minute, 10*time.Millisecond)
		require.NoError(t, py.Interrupt(t.Context()))
		assert.True(t, isRunning(t, sb, "sleep 1001"), "what an earlier cell started is spared")
	})
}

func TestAnalysisOnTheTaggedEngine(t *testing.T) {
	t.Parallel()
	sb := create(t, open(t, exampletest.Config(t)), sandbox.Spec{})
	require.NoError(t, sb.Files().
		WriteFile(t.Context(), "sales.csv", []byte("city,sold,note\nOslo,2,\nLima,9007199254740993,ok\nOslo,3,\n"), 0))
	py := start(t, sb, interpreter.Options{})

	frame := py.run(t, "import pandas as pd\nsales = pd.read_csv('sales.csv')\nsales.head(2)").Results[0]
	assert.Contains(t, frame.HTML, "<table")
	assert.Equal(t, &interpreter.Table{Columns: []string{"city", "sold", "note"}, TotalRows: 2, Rows: [][]any{
		{"Oslo", json.Number("2"), nil}, {"Lima", json.Number("9007199254740993"), "ok"},
	}}, frame.Table)
	totals := py.run(t, "totals = sales.groupby('city').sold.sum()\ntotals").Results[0].Table
	assert.Equal(t, []any{[]string{"city", "sold"}, []any{"Oslo", json.Number("5")}},
		[]any{totals.Columns, totals.Rows[1]})
	long := py.run(t, "pd.DataFrame({'n': range(5000)})").Results[0].Table
	assert.Equal(t, []int{1000, 5000}, []int{len(long.Rows), long.TotalRows})

	plots := py.run(t,
		"import matplotlib.pyplot as plt\ntotals.plot.bar()\nplt.show()\ndisplay('between')\nplt.plot([1, 2]);")
	require.Len(t, plots.Results, 3, "%+v", plots.Error)
	assert.Equal(t, "'between'", plots.Results[1].Text)
	for _, plot := range []interpreter.Result{plots.Results[0], plots.Results[2]} {
		picture, err := png.Decode(bytes.NewReader(plot.PNG))
		require.NoError(t, err)
		assert.Greater(t, picture.Bounds().Dx(), 300)
	}
	own := py.run(t, "figure, _ = plt.subplots(figsize=(1, 1))\nfigure").Results
	require.Len(t, own, 1, "a figure is shown once")
	assert.NotEmpty(t, own[0].PNG)

	py.run(t, "import numpy, pickle, random\nkept = 42\npickle.dumps((random.seed, random.random))")
	assert.Equal(t, "KeyboardInterrupt", py.assertInterruptible(t, "print('started')\nwhile True: totals.sum()").Name)
}

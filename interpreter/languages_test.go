package interpreter_test

import (
	"context"
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/interpreter"
)

func TestOtherLanguages(t *testing.T) {
	t.Parallel()
	sb := create(t, open(t, exampletest.Config(t)), sandbox.Spec{})

	t.Run("bash", func(t *testing.T) {
		sh := start(t, sb, interpreter.Options{Language: interpreter.Bash})
		require.Nil(t, sh.run(t, "cd /tmp; declare -a list=(a b)\r\nspin() { while :; do :; done; }").Error)
		for _, code := range []string{"echo 'open", "break; false", "read line", "(exit 3)"} {
			sh.run(t, code)
		}
		assert.Equal(t, &interpreter.Error{Name: "ExitStatus", Value: "3"}, sh.run(t, "(exit 3)").Error)
		for _, code := range []string{
			"echo started; sleep 1000", "echo started; spin; spin", "nap() { sh -c 'echo started; exec sleep 1000'; }; nap; spin",
		} {
			ctx, cancel := context.WithCancel(t.Context())
			ended := sh.begin(ctx, t, code)
			cancel()
			require.NotErrorIs(t, (<-ended).err, interpreter.ErrRestarted, code)
		}
		run, err := sh.Run(t.Context(), "echo $PWD ${list[1]} $ONCE", interpreter.RunOptions{Env: map[string]string{"ONCE": "it's"}})
		require.NoError(t, err)
		assert.Equal(t, "/tmp b it's\n\n", run.Stdout+sh.run(t, "echo $ONCE").Stdout)
		assert.Contains(t, sh.run(t, "exit 4").Stderr, "bash has exited")
		assert.Equal(t, "/home/user\n", sh.run(t, "pwd").Stdout)
	})

	t.Run("typescript", func(t *testing.T) {
		ts := start(t, sb, interpreter.Options{Language: interpreter.TypeScript})
		require.Nil(t, ts.run(t, "import { sep } from 'path'; interface P { x: number }\nconst p: P = { x: await 6 }").Error)
		assert.Equal(t, "'/42'", ts.value(t, "sep + (p as P).x * 7"))
		assert.Equal(t, "SyntaxError", ts.run(t, "let: = ;").Error.Name)
	})

	t.Run("a Jupyter kernel", func(t *testing.T) {
		other := start(t, sb, interpreter.Options{Language: "python3"})
		run := other.run(t, "print(type(get_ipython()).__name__); kept = 42; kept")
		assert.Equal(t, []string{"ZMQInteractiveShell\n", "42"}, []string{run.Stdout, mainText(run)})
		assert.Equal(t, "ZeroDivisionError", other.run(t, "1/0").Error.Name)
		stopped := other.assertInterruptible(t, "import time; print('started', flush=True); time.sleep(1000)")
		assert.Equal(t, "KeyboardInterrupt", stopped.Name)
		_, err := interpreter.Start(t.Context(), sb, interpreter.Options{Language: "cobol"})
		assert.ErrorIs(t, err, errors.ErrUnsupported)
		assert.ErrorContains(t, err, "its Jupyter kernels are: python3")
	})
}

func TestWhatNotebooksDo(t *testing.T) {
	t.Parallel()
	py := start(t, create(t, open(t, exampletest.Config(t)), sandbox.Spec{}), interpreter.Options{})
	assert.Equal(t, "2", py.value(t, "\n    n = 1\n    if n:\n        n += 1\n    n\n"))
	assert.Len(t, py.run(t, "raise ValueError('x' * 3_000_000)").Error.Value, 3_000_000)

	assert.Equal(t, "2\n", py.run(t, "!echo {n}").Stdout)
	assert.Equal(t, "['a', 'b']", py.value(t, "words = !printf 'a\\nb'\nlist(words)"))
	assert.Contains(t, py.run(t, "%%time\nn += 1").Stdout, "Wall time")
	assert.Equal(t, "NameError", py.run(t, "%time missing").Error.Name)
	assert.Equal(t, "3", py.value(t, "n"))
	assert.Equal(t, "7", py.value(t, "!d=$(python3 -m site --user-site); mkdir -p $d; echo x = 7 >$d/fresh.py\nimport fresh; fresh.x"))

	assert.NotEmpty(t, py.run(t, "from PIL import Image; Image.new('RGB', (2, 2)).show()").Results[0].PNG)
	assert.Contains(t, py.run(t, "import plotly.graph_objects as go; go.Figure(go.Bar(y=[1])).show()").Results[0].HTML, "Plotly.newPlot")
	assert.Equal(t, "x", py.run(t, "display({'text/latex': 'x'}, raw=True)").Results[0].LaTeX)

	for code, want := range map[string]string{
		"plot([1, 2], [3, float('nan')], label='l')": `line [{"label":"l","points":[[1,3]]}]`,
		"scatter(['a'], [0.1])":                      `scatter [{"label":"Dataset 0","points":[["a",0.1]]}]`,
		"barh(['a'], [5], label='g')":                `bar [{"group":"g","label":"a","value":5}]`,
		"pie([1], labels=['all'])":                   `pie [{"angle":360,"label":"all","radius":1}]`,
		"boxplot([1, 2, 3, 4, 50])": `box_and_whisker ` +
			`[{"first_quartile":2,"label":"1","max":4,"median":3,"min":1,"outliers":[50],"third_quartile":4}]`,
		"imshow([[1]])": `unknown []`,
	} {
		var chart struct {
			Type     string
			Elements any
		}
		run := py.run(t, "import matplotlib.pyplot as plt; plt."+code+";")
		require.NoError(t, json.Unmarshal(run.Results[0].Chart, &chart), code)
		kind, elements, _ := strings.Cut(want, " ")
		got, _ := json.Marshal(chart.Elements)
		assert.Equal(t, kind, chart.Type)
		assert.JSONEq(t, elements, string(got))
	}
}

package interpreter_test

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/interpreter"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/runc"
)

func TestPauseAndForkOnTheTaggedEngine(t *testing.T) {
	t.Parallel()
	pauseAndFork(t, exampletest.Config(t))
}

func TestPauseAndForkOnRunc(t *testing.T) {
	t.Setenv("PATH", filepath.Dir(testenv.Tool(t, "criu"))+string(os.PathListSeparator)+os.Getenv("PATH"))
	cfg := exampletest.Config(t)
	cfg.Providers = []provider.Provider{runc.New(runc.Options{Binary: testenv.Tool(t, "runc")})}
	pauseAndFork(t, cfg)
}

func pauseAndFork(t *testing.T, cfg sandbox.Config) {
	cfg.MemoryDir = testenv.MemoryDir(t)
	m := open(t, cfg)
	sb := create(t, m, sandbox.Spec{
		Name: "notebook", Persistence: sandbox.Memory, Isolation: cfg.Providers[0].Isolation(),
		Limits: sandbox.Limits{Memory: 512 << 20}, // the emulated host has little room for memory files
	})
	py := start(t, sb, interpreter.Options{Name: "py"})
	seeded := start(t, sb, interpreter.Options{Name: "seeded"})
	js := start(t, sb, interpreter.Options{Name: "js", Language: interpreter.JavaScript})
	const (
		pyDraws = "print(random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex())"
		jsDraws = "console.log(Math.random(), randomUUID(), randomInt(2 ** 40), randomBytes(8).toString('hex'), " +
			"webcrypto.randomUUID(), webcrypto.getRandomValues(new BigUint64Array(1))[0])"
	)
	py.value(t, "import numpy, os, random, ssl, time\nkept = 42\n"+pyDraws)
	js.value(t, "import { randomBytes, randomInt, randomUUID, webcrypto } from 'crypto'\nconst kept = 42\n"+jsDraws)
	seeded.value(t, "import numpy, random, time\nrandom.seed(7); numpy.random.seed(7)")

	// Each context is in the middle of a cell.
	waiting := py.begin(t.Context(), t,
		"print('started')\nwhile not os.path.exists('go'): time.sleep(0.01)\nprint('for nobody'); kept += 1")
	sleeping := seeded.begin(t.Context(), t, "print('started'); time.sleep(10000)")
	stuck := js.begin(t.Context(), t, "console.log('started'); await new Promise(() => {})")
	forks, err := sb.Fork(t.Context(), 1, sandbox.ForkOptions{Memory: true})
	require.NoError(t, err)
	require.Empty(t, waiting, "a fork leaves the original's cell running")
	require.NoError(t, sb.Pause(t.Context()))
	for _, ended := range []<-chan outcome{waiting, sleeping, stuck} {
		assert.ErrorIs(t, (<-ended).err, sandbox.ErrClosed)
	}
	resumed, err := open(t, cfg).Resume(t.Context(), "notebook", sandbox.Spec{})
	require.NoError(t, err)

	var draws [2][]string
	for i, sb := range []sandbox.Sandbox{forks[0], resumed} {
		all, err := interpreter.List(t.Context(), sb)
		require.NoError(t, err)
		require.Equal(t, []interpreter.Info{js.Info(), py.Info(), seeded.Info()}, all)
		py, seeded, js := reopen(t, sb, "py"), reopen(t, sb, "seeded"), reopen(t, sb, "js")

		require.NoError(t, sb.Files().WriteFile(t.Context(), "go", nil, 0))
		next := py.run(t, "kept")
		assert.Equal(t, []string{"43", ""}, []string{mainText(next), next.Stdout},
			"the cell went on, and the next one waited for it")

		_, err = seeded.Run(t.Context(), "random.seed(0)", interpreter.RunOptions{Timeout: 50 * time.Millisecond})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.ErrorContains(t, err, "the cell did not start")
		assert.Equal(t, "True", seeded.value(t,
			"(random.random(), numpy.random.rand()) == (random.Random(7).random(), numpy.random.RandomState(7).rand())"))

		if sb == resumed {
			require.NoError(t, js.Interrupt(t.Context()))
		} else {
			_, err = js.Run(t.Context(), "kept = 0", interpreter.RunOptions{Timeout: 50 * time.Millisecond})
			require.ErrorContains(t, err, "the cell did not start")
		}
		assert.Equal(t, "42", js.value(t, "kept"))
		draws[i] = strings.Fields(py.run(t, pyDraws).Stdout + js.run(t, jsDraws).Stdout)
		require.Len(t, draws[i], 9)
		require.NoError(t, py.Close(t.Context()))
		require.NoError(t, seeded.Close(t.Context()))
		require.NoError(t, js.Close(t.Context()))
	}
	for i := range draws[0] {
		assert.NotEqual(t, draws[0][i], draws[1][i], "draw %d", i)
	}
}

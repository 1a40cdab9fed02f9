package interpreter_test

import (
	"context"
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/interpreter"
)

func TestJavaScript(t *testing.T) {
	t.Parallel()
	sb := create(t, open(t, exampletest.Config(t)), sandbox.Spec{})
	require.NoError(t, sb.Files().WriteFile(t.Context(), "old.js", []byte("exports.n = 1; process.send?.('forked')"), 0))
	require.NoError(t, sb.Files().WriteFile(t.Context(), "new.mjs", []byte("export default 2; export const n = 3"), 0))
	js := start(t, sb, interpreter.Options{Language: interpreter.JavaScript})
	require.Equal(t, 1, js.run(t, "const kept = 42, { execSync, fork, spawn } = require('child_process')").Count)

	t.Run("values", func(t *testing.T) {
		for _, cell := range [][2]string{
			{"", ""},
			{"kept + 1 // comment", "43"},
			{"const a = 1; let b = 2; class C {}; function f() { return a + b }", ""},
			{"const a = await Promise.resolve(10); let b = 20; class C {}; f()", "30"},
			{"let a = 5; a += 1", "6"},
			{"const b = 7; b", "7"},
			{"Promise.resolve(null)", "null"},
			{"[10n ** 20n, -0, Symbol('s')]", "[ 100000000000000000000n, -0, Symbol(s) ]"},
			{"// const in a comment\nconst a = `\nconst b`; a", `'\nconst b'`},
			{"[\"import\", \"x\", 'const']", "[ 'import', 'x', 'const' ]"},
			{"NaN", "NaN"},
			{"require('./old.js').n + (await import('./new.mjs')).n", "4"},
			{"import two, { n as three } from './new.mjs'\nimport * as p from \"node:path\"\nimport 'os'\n[two, three, p.sep]",
				"[ 2, 3, '/' ]"},
			{"({ import(s) { return s } }).import(`import('x')`) // import y from 'z'", `"import('x')"`},
			{"await new Promise((tell) => fork('./old.js').on('message', tell))", "'forked'"},
			{"await require('util').promisify(setTimeout)(1, 8)", "8"},
			{"require('fs').readFileSync(0, 'utf8') + (process.env.SANDBOX_KERNEL ?? '')", "''"},
			{"let lines = 0; for await (const _ of process.stdin) lines++; lines", "0"},
			{"const c = require('crypto'); [c.randomInt(5, 6), c.randomUUID()[14], c.randomFillSync(new Uint16Array(3), " +
				"1, 1)[2]]", "[ 5, '4', 0 ]"},
			{"(await require('util').promisify(c.randomBytes)(9)).length", "9"},
			{"'" + strings.Repeat("é", 200_000) + "'.length", "200000"},
		} {
			assert.Equal(t, cell[1], js.value(t, cell[0]), "%.80s", cell[0])
		}
	})

	t.Run("output", func(t *testing.T) {
		run := js.run(t,
			`console.log("%d", 1); console.error("warning"); execSync("echo child", { stdio: "inherit" }); process.stdout.write("é".repeat(200000))`)
		assert.Equal(t, "1\nchild\n"+strings.Repeat("é", 200_000), run.Stdout)
		assert.Equal(t, "warning\n", run.Stderr)
	})

	t.Run("rich forms", func(t *testing.T) {
		assert.Equal(t, []interpreter.Result{
			{Text: "<Buffer ff d8 ff>", JPEG: []byte{0xff, 0xd8, 0xff}},
			{Text: "Set(0) {}"},
			{IsMain: true, Text: "{ a: [ 1 ] }", JSON: json.RawMessage(`{"a":[1]}`)},
		}, js.run(t, "display(Buffer.from('ffd8ff', 'hex'), new Set()); ({ a: [1] })").Results)
	})

	t.Run("errors", func(t *testing.T) {
		failure := js.run(t, "function fail() {\n  throw new RangeError('no good')\n}\nfail()").Error
		assert.EqualError(t, failure, "RangeError: no good")
		assert.Regexp(t, `^RangeError: no good\n +at fail \(<cell-\d+>:2:9\)\n +at <cell-\d+>:4:1$`, failure.Traceback)
		assert.Regexp(t, `^SyntaxError: .*\n +at <cell-\d+>:2:4$`, js.run(t, "1\n2 +* 3").Error.Traceback)
		assert.EqualError(t, js.run(t, "throw 'plain'").Error, "Error: plain")
		assert.Equal(t, "TypeError", js.run(t, "const outer = 1; { const inner = 1; inner = 2 }").Error.Name)
		assert.Equal(t, "SyntaxError", js.run(t, "let twice; const twice = 1").Error.Name)
		assert.Equal(t, "RangeError", js.run(t, "(async () => { await null; fail() })()").Error.Name)
		stray := js.run(t,
			"setTimeout(fail); Promise.reject(new Error('stray')); await new Promise((wake) => setTimeout(wake, 5))")
		assert.Nil(t, stray.Error)
		assert.Contains(t, stray.Stderr, "Uncaught Error: stray")
		assert.Contains(t, stray.Stderr, "Uncaught RangeError")
	})

	t.Run("variables of one cell", func(t *testing.T) {
		run, err := js.Run(t.Context(), "execSync('echo $BRIEF').toString()",
			interpreter.RunOptions{Env: map[string]string{"BRIEF": "b"}})
		require.NoError(t, err)
		assert.Equal(t, `'b\n'`, mainText(run))
		assert.Empty(t, js.value(t, "process.env.BRIEF"))
	})

	t.Run("interrupts", func(t *testing.T) {
		js.run(t,
			"void spawn('sleep', ['1001']); const nap = (ms) => new Promise((wake) => setTimeout(wake, ms)); let naps = 0")
		for _, code := range []string{
			"console.log('started'); for (;;);",
			"for (;;) console.log('started'.repeat(1000))",
			"await nap(1); console.log('started'); for (;;);",
			"console.log('started'); for (;;) await null",
			"await new Promise(() => setTimeout(() => { console.log('started'); for (;;); }))",
			"console.log('started'); /(a*)*b/.test('a'.repeat(99))",
			"console.log('started'); await new Promise(() => {})",
			"require('v8').setFlagsFromString('--expose-gc'); const collect = require('vm').runInNewContext('gc')\n" +
				"nap(1).then(() => collect()).then(() => nap(1)).then(() => console.log('started')); await new Promise(() => {})",
			"execSync('echo started; sleep 1000; :', { stdio: 'inherit' })",
			"for (;;) { await nap(1); naps++; console.log('started') }",
		} {
			assert.Equal(t, "Interrupted", js.assertInterruptible(t, code).Name, code)
		}
		for timeout := time.Nanosecond; timeout < 10*time.Millisecond; timeout *= 100 {
			_, err := js.Run(t.Context(), "await new Promise(() => {})", interpreter.RunOptions{Timeout: timeout})
			require.ErrorIs(t, err, context.DeadlineExceeded)
		}
		assert.Equal(t, "true", js.value(t, "const before = naps; await nap(30); naps === before"),
			"an interrupted cell does not wake")
		assert.Eventually(t, func() bool { return !isRunning(t, sb, "sleep 1000") }, time.Minute, 10*time.Millisecond)

		pid := js.value(t, "process.once('SIGUSR2', () => { require('fs').writeFileSync('spinning', ''); for (;;); }).pid")
		_, err := sb.Exec(t.Context(),
			sandbox.Cmd{Args: []string{"sh", "-c", "kill -USR2 " + pid + "; until [ -e spinning ]; do sleep 0.01; done"}})
		require.NoError(t, err)
		require.NoError(t, js.Interrupt(t.Context()))
		assert.Equal(t, "42", js.value(t, "kept"), "a callback that spins between cells is stopped too")
		assert.True(t, isRunning(t, sb, "sleep 1001"), "what an earlier cell started is spared")
	})

	t.Run("globals that the kernel uses", func(t *testing.T) {
		js.run(t, "const process = 1, Buffer = 2, JSON = 3")
		assert.Equal(t, "[ 1, 2, 3 ]", js.value(t, "[process, Buffer, JSON]"))
	})
}

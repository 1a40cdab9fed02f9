package providertest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

var longShellCases = slices.Concat(
	[]testCase{
		newCase("StateLastsFromCallToCall", inEachShell(shellKeepsState), provider.Subprocesses),
		newCase("NoScriptWedgesItOrMixesCalls", inEachShell(shellSurvivesScripts), provider.Subprocesses),
		newCase("ATimeoutStopsOnlyItsCall", inEachShell(shellSurvivesTimeouts), provider.Subprocesses),
		newCase("EachCallPassesTheGate", shellPassesGate, provider.Subprocesses),
		newCase("ItHasItsOwnUser", shellOfUser, provider.Subprocesses, provider.Users),
	},
	withPersistence(provider.Memory, newCase("AResumeAndAForkHaveIt", shellInMemory, provider.Subprocesses)),
	withPersistence(provider.Filesystem,
		newCase("SoDoesAnAdopter", shellAdopted, provider.Subprocesses, provider.Outlive)),
)

// A testShell is a shell with helper methods that fail the test on an error.
type testShell struct {
	shell sandbox.Shell
	testSandbox
}

func (b testSandbox) shellNamed(name string) testShell {
	return testShell{b.Shell(sandbox.ShellOptions{Name: name}), b}
}

func (s testShell) call(text string) sandbox.Result {
	s.Helper()
	result, err := s.shell.Run(s.ctx, sandbox.Script{Text: text})
	require.NoError(s, err, text)
	return result
}

// says checks that a script succeeds, and prints want and nothing else.
func (s testShell) says(want, text string) {
	s.Helper()
	result := s.call(text)
	assert.Equal(s, want, strings.TrimSuffix(string(result.Stdout), "\n"), text)
	assert.Empty(s, string(result.Stderr), text)
	assert.Zero(s, result.ExitCode, text)
}

// inEachShell runs a case in the suite's own sh and, where the engine has the host image, in the host's bash and sh.
func inEachShell(run func(s testShell, isBash bool)) func(*env) {
	return func(e *env) {
		run(e.createDefault().shellNamed(""), false)
		if !e.caps.Has(provider.HostImage) {
			return
		}
		b := e.create(sandbox.Spec{Image: "host"})
		run(b.shellNamed("bash"), true)
		b.output(shell("mkdir /only; ln -s /bin/sh /bin/sleep /bin/cat /bin/seq /bin/mkdir /bin/rm /only"))
		run(testShell{b.Shell(sandbox.ShellOptions{Name: "sh", Env: map[string]string{"PATH": "/only"}}), b}, false)
	}
}

const shellSetUp = `mkdir -p '/tmp/a b'; cd '/tmp/a b'; plain='it'\''s'; export EXPORTED=2; ` +
	`greet() { echo "hello $1"; }`

// assertSetUp checks that the shell still has what shellSetUp gave it.
func (s testShell) assertSetUp(withFunctions bool) {
	s.Helper()
	s.says("/tmp/a b it's 2", `echo $PWD $plain $(sh -c 'echo $EXPORTED')`)
	if withFunctions {
		s.says("hello you", "greet you")
	}
}

func shellKeepsState(s testShell, _ bool) {
	assert.Equal(s, "/tmp/a b", s.call(shellSetUp).Dir)
	s.assertSetUp(true)
	result := s.call("printf out; printf err >&2; (exit 3)")
	assert.Equal(s, []string{"out", "err"}, []string{string(result.Stdout), string(result.Stderr)})
	assert.Equal(s, sandbox.Exit{ExitCode: 3, Dir: "/tmp/a b"}, result.Exit)

	var streamed bytes.Buffer
	_, err := s.shell.Run(s.ctx, sandbox.Script{Text: "seq 200000", Stdout: &streamed})
	require.NoError(s, err)
	assert.Equal(s, 200000, strings.Count(streamed.String(), "\n"))
	s.shellNamed("another").says("", "echo $plain")

	var calls sync.WaitGroup
	for i := range 8 {
		calls.Go(func() { s.says(fmt.Sprint(i, "\n", i), fmt.Sprintf("n=%d; echo $n; sleep 0.01; echo $n", i)) })
	}
	calls.Wait()

	job := strings.TrimSpace(string(s.call("sleep 1000 & echo $!").Stdout))
	require.NoError(s, s.shell.Close(s.ctx))
	s.says("gone", "echo ${plain:-gone}; ! kill -0 "+job+" 2>/dev/null")
}

func shellSurvivesScripts(s testShell, isBash bool) {
	s.call(shellSetUp)
	for _, text := range []string{"if then", "echo 'unclosed", `echo "$(`, "}", "echo ${missing?}", "no-such-program"} {
		result := s.call(text)
		assert.NotZero(s, result.ExitCode, text)
		assert.NotEmpty(s, result.Stderr, text)
		s.assertSetUp(true)
	}
	for _, text := range []string{
		"cat", "read line || true", "cat <<END\nno end", "exec >/dev/null 2>&1", "exec </dev/zero", "return 0", "",
		"trap '' INT URG; trap - INT", "PS1=prompt; PS2=more", "set -e; true", `echo \`,
	} {
		s.call(text)
		s.assertSetUp(true)
	}
	s.call("false")
	s.assertSetUp(true)

	s.call("while :; do echo noise; echo noise >&2; sleep 0.01; done & job=$!")
	s.says("mine", "sleep 0.1; kill -0 $job && echo mine")
	s.call("kill $job; wait; sleep 0.05 &")
	time.Sleep(200 * time.Millisecond) // the job ends between two calls
	s.assertSetUp(true)

	for text, status := range map[string]int{"echo bye; exit 7": 7, "set -e; echo bye; false; echo not reached": 1} {
		result := s.call(text)
		assert.Equal(s, "bye\n", string(result.Stdout))
		assert.Equal(s, sandbox.Exit{ExitCode: status, Dir: "/tmp/a b"}, result.Exit)
		s.assertSetUp(isBash)
	}
	assert.True(s, s.call("kill -9 $$").LostShell)
	s.says("afresh", "echo ${plain:-afresh}")
}

func shellSurvivesTimeouts(s testShell, isBash bool) {
	s.call(shellSetUp + "; sleep 1000 & job=$!")
	scripts := []string{
		"sleep 1000",
		"inner() { sleep 1000 | cat; reached=1; }; for i in 1 2; do inner; done",
		`export reached=$(sleep 1000)x`,
		`sh -c 'trap "" INT TERM; sleep 1000'`,
		"(sleep 1000 &); sleep 1000 & wait",
	}
	if isBash { // BusyBox sometimes deadlocks when it is interrupted in its own code, and is then lost
		scripts = append(scripts, "while :; do :; done")
	}
	for _, text := range scripts {
		// The timeout is the context's, and starts with the script's output, so that it suits a machine of any speed.
		ctx, cancel := context.WithCancel(s.ctx)
		soon := writerFunc(func(data []byte) (int, error) {
			time.AfterFunc(100*time.Millisecond, cancel)
			return len(data), nil
		})
		_, err := s.shell.Run(ctx, sandbox.Script{Text: "echo; " + text + "; reached=1", Stdout: soon})
		assert.ErrorIs(s, err, context.Canceled, text)
		s.says("", "kill -0 $job && echo $reached")
		s.assertSetUp(true)
	}
	result, err := s.shell.Run(s.ctx, sandbox.Script{Text: "sleep 1000", Timeout: 200 * time.Millisecond})
	require.NoError(s, err)
	assert.True(s, result.TimedOut)
	assert.Equal(s, "/tmp/a b", result.Dir)
	s.eventually("only the first job is left", func() bool {
		return strings.Count(string(s.call("cat /proc/[0-9]*/cmdline").Stdout), "sleep\x001000") == 1
	})
	require.NoError(s, s.shell.Close(s.ctx))
}

func shellPassesGate(e *env) {
	m := e.openWith(e.T, sandbox.Config{
		StateDir: testenv.TempDir(e),
		Decide: func(_ context.Context, _ sandbox.Listing, action audit.Action) error {
			if slices.Contains(action.Args, "x=refused") {
				return errors.New("not that")
			}
			return nil
		},
	})
	b := e.createIn(m, sandbox.Spec{})
	s := b.shellNamed("main")
	s.call("x=allowed")
	_, err := s.shell.Run(e.ctx, sandbox.Script{Text: "x=refused"})
	assert.ErrorIs(e, err, sandbox.ErrRefused)

	conn, err := m.Connect(e.ctx, b.Info().ID)
	require.NoError(e, err)
	defer conn.Close()
	testShell{conn.Shell(sandbox.ShellOptions{Name: "main"}), b}.says("allowed", "echo $x")

	var scripts []string
	_, records := e.readLog(m, b.Info().Log)
	for _, r := range records {
		if r.Kind == audit.Command && r.Op == "shell" {
			scripts = append(scripts, r.Args[2])
		}
	}
	assert.Equal(e, []string{"x=allowed", "x=refused", "echo $x"}, scripts)
}

func shellOfUser(e *env) {
	b := e.createDefault()
	s := testShell{b.Shell(sandbox.ShellOptions{User: "app", Dir: "/tmp", Env: map[string]string{"A": "1"}}), b}
	s.says(fmt.Sprint(appID, " /tmp 1"), "echo $(id -u) $PWD $A >/dev/stdout; kept=2; exit")
	s.shell = b.Shell(sandbox.ShellOptions{Env: map[string]string{"A": "it's"}})
	s.says(fmt.Sprint(appID, " 2"), "echo $(id -u) $kept")
	s.shell = b.Shell(sandbox.ShellOptions{Env: map[string]string{"A": "'new'"}})
	s.says("'new'", "echo $A")
}

func shellInMemory(e *env) {
	b := e.create(sandbox.Spec{Name: "shell", Persistence: sandbox.Memory, Limits: e.smallLimits()})
	b.shellNamed("").call(shellSetUp + "; sleep 1000 & job=$!")
	require.NoError(e, b.Pause(e.ctx))
	b = e.resume(e.manager, "shell", sandbox.Spec{})
	for _, each := range append(b.fork(1, sandbox.ForkOptions{Memory: true}), b) {
		each.shellNamed("").assertSetUp(true)
		each.shellNamed("").says("", "kill -0 $job")
	}
}

func shellAdopted(e *env) {
	b := e.create(e.outliving("adopted-shell", sandbox.Spec{}))
	b.shellNamed("").call(shellSetUp)
	b.handOver(sandbox.Spec{}).shellNamed("").assertSetUp(true)
}

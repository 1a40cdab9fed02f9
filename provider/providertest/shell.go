package providertest

import (
	"context"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var shellCases = []testCase{
	newCase("BackgroundChildrenLiveOn", background, provider.Subprocesses),
	newCase("ATimeoutKillsTheWholeTree", treeKill, provider.Subprocesses),
	newCase("NoTrickDodgesATimeout", func(e *env) { evadedTimeout(e, sandbox.Spec{}) }, provider.Subprocesses),
	newCase("NorDoesOneWithNewPrivileges", func(e *env) { evadedTimeout(e, sandbox.Spec{AllowNewPrivileges: true}) },
		provider.Subprocesses, provider.NewPrivileges),
	newCase("ExitsAreToldApart", shellExits, provider.Subprocesses),
	newCase("OrphansAreReaped", orphans, provider.Subprocesses),
	newCase("StandardStreamsCanBeReopened", reopenStreams, provider.Subprocesses),
	newCase("Users", users, provider.Subprocesses, provider.Users),
}

// commandLines returns the state and the arguments of each process in the guest.
func (b testSandbox) commandLines() string {
	return b.output(sandbox.Cmd{Args: []string{"ps", "-o", "stat,args"}})
}

// background checks that a command's background children outlive the command, and can still write output.
func background(e *env) {
	b := e.createDefault()
	assert.Equal(e, "done", b.output(shell("sleep 3000 & echo done")))
	b.eventually("the child runs", func() bool { return strings.Contains(b.commandLines(), "sleep 3000") })

	b.output(shell("(until [ -e /tmp/go ]; do sleep 0.05; done; seq 100000 && echo late && touch /tmp/alive) &"))
	b.write("/tmp/go", "")
	b.eventually("the child has written and survived", func() bool {
		_, err := b.files.Stat(e.ctx, "/tmp/alive")
		return err == nil
	})
}

// treeKill checks that a timeout or a cancellation kills all of a command's descendants, and no other command's.
func treeKill(e *env) {
	b := e.createDefault()
	b.output(shell("sleep 3000 &"))
	cmd := shell("trap '' TERM; setsid sleep 3001 & (setsid sleep 3002 &); echo start; sleep 3003")
	result := b.runUntilOutput(cmd)
	assert.True(e, result.TimedOut)
	assert.Equal(e, "start\n", string(result.Stdout))

	ctx, cancel := context.WithCancel(e.ctx)
	cmd.Stdout = writerFunc(func(p []byte) (int, error) {
		cancel()
		return len(p), nil
	})
	_, err := b.Exec(ctx, cmd)
	require.ErrorIs(e, err, context.Canceled)

	left := b.commandLines()
	assert.Contains(e, left, "sleep 3000", "another command's child was killed")
	assert.NotRegexp(e, "sleep 300[123]", left)
}

// shellExits checks that an exit status is told apart from a death by signal.
func shellExits(e *env) {
	b := e.createDefault()
	missing := b.run(shell("no-such-cmd"))
	assert.Equal(e, sandbox.Exit{ExitCode: 127}, missing.Exit)
	assert.Contains(e, string(missing.Stderr), "no-such-cmd")
	assert.Equal(e, sandbox.Exit{ExitCode: 126}, b.run(shell("/etc/passwd")).Exit)
	assert.Equal(e, sandbox.Exit{ExitCode: 137}, b.run(shell("exit 137")).Exit)
	assert.Equal(e, provider.Killed(sandbox.SIGKILL), b.run(shell("kill -9 $$")).Exit)
	assert.Equal(e, provider.Killed(sandbox.SIGTERM), b.run(shell("kill $$")).Exit)
}

// orphans checks that orphaned processes do not stay as zombies.
func orphans(e *env) {
	b := e.createDefault()
	b.output(shell("for i in 1 2 3 4 5; do (true &); done"))
	b.eventually("no zombie is left", func() bool { return !strings.Contains(b.commandLines(), "\nZ") })
}

// reopenStreams checks that /dev/stdin, /dev/stdout and /dev/stderr can be opened.
func reopenStreams(e *env) {
	cmd := shell("cat /dev/stdin >/dev/stdout; echo err >/dev/stderr")
	cmd.Stdin = strings.NewReader("in")
	if e.caps.Has(provider.Users) {
		cmd.User = "app"
	}
	result := e.createDefault().run(cmd)
	assert.Equal(e, "in", string(result.Stdout))
	assert.Equal(e, "err\n", string(result.Stderr))
}

// users checks the ids, groups and home directory that each form of a user gives.
func users(e *env) {
	b := e.createDefault()
	for user, want := range map[string]string{
		"":          "0 0 0 /root",
		"app":       "1234 1234 1234 4321 /home/app",
		"app:extra": "1234 4321 4321 /home/app",
		"777:888":   "777 888 888 /",
	} {
		cmd := shell("echo $(id -u) $(id -g) $(id -G) $HOME")
		cmd.User = user
		assert.Equal(e, want, b.output(cmd), "user %q", user)
	}
	assert.ErrorIs(e, b.execError(sandbox.Cmd{Args: []string{"id"}, User: "stranger"}), sandbox.ErrUnknownUser)
	_, err := e.manager.Create(e.ctx, e.withDefaults(sandbox.Spec{User: "stranger"}))
	assert.ErrorIs(e, err, sandbox.ErrUnknownUser)
}

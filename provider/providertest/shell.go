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
	needing("BackgroundChildrenLiveOn", background, provider.Subprocesses),
	needing("ATimeoutKillsTheWholeTree", treeKill, provider.Subprocesses),
	needing("NoTrickDodgesATimeout", func(e *env) { dodgingATimeout(e, sandbox.Spec{}) }, provider.Subprocesses),
	needing("NorDoesOneWithNewPrivileges", func(e *env) { dodgingATimeout(e, sandbox.Spec{AllowNewPrivileges: true}) },
		provider.Subprocesses, provider.NewPrivileges),
	needing("ExitsAreToldApart", shellExits, provider.Subprocesses),
	needing("OrphansAreReaped", orphans, provider.Subprocesses),
	needing("StandardStreamsCanBeReopened", reopenStreams, provider.Subprocesses),
	needing("Users", users, provider.Subprocesses, provider.Users),
}

func (b box) commandLines() string {
	return b.output(sandbox.Cmd{Args: []string{"ps", "-o", "stat,args"}})
}

func background(e *env) {
	b := e.plain()
	assert.Equal(e, "done", b.output(shell("sleep 3000 & echo done")))
	b.eventually("the child runs", func() bool { return strings.Contains(b.commandLines(), "sleep 3000") })

	b.output(shell("(until [ -e /tmp/go ]; do sleep 0.05; done; seq 100000 && echo late && touch /tmp/alive) &"))
	b.write("/tmp/go", "")
	b.eventually("the child has written and survived", func() bool {
		_, err := b.files.Stat(e.ctx, "/tmp/alive")
		return err == nil
	})
}

func treeKill(e *env) {
	b := e.plain()
	b.output(shell("sleep 3000 &"))
	cmd := shell("trap '' TERM; setsid sleep 3001 & (setsid sleep 3002 &); echo start; sleep 3003")
	result := b.untilItSpeaks(cmd)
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

func shellExits(e *env) {
	b := e.plain()
	missing := b.run(shell("no-such-cmd"))
	assert.Equal(e, sandbox.Exit{ExitCode: 127}, missing.Exit)
	assert.Contains(e, string(missing.Stderr), "no-such-cmd")
	assert.Equal(e, sandbox.Exit{ExitCode: 126}, b.run(shell("/etc/passwd")).Exit)
	assert.Equal(e, sandbox.Exit{ExitCode: 137}, b.run(shell("exit 137")).Exit)
	assert.Equal(e, provider.Killed(sandbox.SIGKILL), b.run(shell("kill -9 $$")).Exit)
	assert.Equal(e, provider.Killed(sandbox.SIGTERM), b.run(shell("kill $$")).Exit)
}

func orphans(e *env) {
	b := e.plain()
	b.output(shell("for i in 1 2 3 4 5; do (true &); done"))
	b.eventually("no zombie is left", func() bool { return !strings.Contains(b.commandLines(), "\nZ") })
}

func reopenStreams(e *env) {
	cmd := shell("cat /dev/stdin >/dev/stdout; echo err >/dev/stderr")
	cmd.Stdin = strings.NewReader("in")
	if e.caps.Has(provider.Users) {
		cmd.User = "app"
	}
	result := e.plain().run(cmd)
	assert.Equal(e, "in", string(result.Stdout))
	assert.Equal(e, "err\n", string(result.Stderr))
}

func users(e *env) {
	b := e.plain()
	for user, want := range map[string]string{
		"": "0 0 0 /root", "app": "1234 1234 1234 4321 /home/app", "app:extra": "1234 4321 4321 /home/app", "777:888": "777 888 888 /",
	} {
		cmd := shell("echo $(id -u) $(id -g) $(id -G) $HOME")
		cmd.User = user
		assert.Equal(e, want, b.output(cmd), "user %q", user)
	}
	assert.ErrorIs(e, b.refusal(sandbox.Cmd{Args: []string{"id"}, User: "stranger"}), sandbox.ErrUnknownUser)
	_, err := e.manager.Create(e.ctx, e.complete(sandbox.Spec{User: "stranger"}))
	assert.ErrorIs(e, err, sandbox.ErrUnknownUser)
}

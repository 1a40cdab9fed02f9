package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestAResumeObeysASettingThatIsTurnedOff(t *testing.T) {
	u := newUser(t)
	const report = `grep NoNewPrivs /proc/self/status | cut -f2; id -u; ls /shown 2>/dev/null; true`
	shown := u.file("")
	shown = shown[:strings.LastIndexByte(shown, '/')]
	resume := func(flags ...string) []string {
		args := append(append([]string{"run", "--name=a"}, flags...), "sh", "-c", report)
		return strings.Fields(u.succeed(args...))
	}
	assert.Equal(t, []string{"0", "7"}, resume("--provider=runc", "--allow-new-privileges", "--user=7"))
	assert.Equal(t, []string{"1", "0"}, resume("--allow-new-privileges=false", "--user="))
	assert.Len(t, resume("--allow-new-privileges", "--bind", shown+":/shown"), 3)
	assert.Equal(t, []string{"1", "0"}, resume("-f", u.file("{allowNewPrivileges: false, binds: []}")))
	allowing := u.file("allowNewPrivileges: true")
	assert.Equal(t, []string{"1", "0"}, resume("-f", allowing, "--allow-new-privileges=false"))

	ephemeral := u.file("{name: a, persistence: ephemeral}")
	for _, flags := range [][]string{{"--persist=ephemeral"}, {"--from=abcdef123456"}, {"-f", ephemeral}} {
		assert.Equal(t, 125, u.run(append(append([]string{"run", "--name=a"}, flags...), "true")...).status, flags)
	}
}

func TestAResumeKeepsAnotherDirectory(t *testing.T) {
	u := newUser(t)
	in := func(dir, script string) string {
		return u.succeed("run", "--name=a", "--persist=directory", "-w", dir, "sh", "-c", script)
	}
	in("/first", "mkdir inner; echo one >inner/file")
	in("/second", "echo two >file")
	assert.Equal(t, "one\ntwo", in("/first/inner", "cat file /second/file"))
}

func TestARefusedDirectoryIsNotSaved(t *testing.T) {
	u := newUser(t)
	u.succeed("run", "--provider=runc", "--name=a", "--persist=directory", "-w", "/outer/inner", "true")
	assert.Contains(t, u.run("run", "--name=a", "--persist=directory", "-w", "/outer", "true").stderr,
		"cannot keep /outer")
	assert.Equal(t, "/outer/inner", u.succeed("run", "--name=a", "pwd"))
}

func TestALogHoldsNoTokenAndCanBeRemoved(t *testing.T) {
	u := newUser(t)
	u.succeed("run", "--name=a", "-e", "API_TOKEN=dummy-91b7c2e6", "true")
	u.succeed("run", "--name=a", "sh", "-c", `/bin/echo "of the child $API_TOKEN"`)
	shown := u.succeed("audit", "show", "a")
	assert.Contains(t, shown, "of the child [secret]")
	assert.NotContains(t, shown, "dummy-91b7c2e6")

	assert.Contains(t, u.run("audit", "rm", "absent").stderr, "not found")
	u.succeed("audit", "rm", "a")
	assert.NotContains(t, u.succeed("audit", "ls"), "paused")
	u.succeed("run", "--name=a", "true")
	assert.Contains(t, u.succeed("audit", "show", "a"), "lost")
}

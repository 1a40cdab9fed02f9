//go:build linux

package main

import (
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// These look at a sandbox from the host.

func isAlive(pid int) bool {
	status := testenv.ReadProc(pid, "status")
	return status != "" && !strings.Contains(status, "zombie")
}

func (u *user) ids() (ids []string) {
	for _, name := range testenv.Leftovers(u, u.stateDir) {
		if id, ok := strings.CutSuffix(name, ".lock"); ok {
			ids = append(ids, id)
		}
	}
	return ids
}

func TestASandboxDiesWithItsOwner(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		workspace := u.TempDir()
		victim := u.start("run", provider, "--bind", workspace+":/workspace:rw", "sh", "-c", "echo; sleep 1000")
		id, processes := u.ids()[0], testenv.Descendants(victim.Process.Pid)
		require.NotEmpty(u, testenv.HostLeftovers(id))
		survivor := u.start("run", provider, "sh", "-c", "trap 'exit 9' INT; echo; while sleep 0.1; do :; done")

		require.NoError(u, victim.Process.Kill())
		statusOf(victim)
		for _, pid := range processes {
			require.Eventually(u, func() bool { return !isAlive(pid) }, time.Minute, 10*time.Millisecond)
		}
		require.Zero(u, u.run("run", provider, "true").status)
		assert.NotContains(u, u.ids(), id)
		assert.Eventually(u, func() bool { return len(testenv.HostLeftovers(id)) == 0 }, time.Minute, 10*time.Millisecond)
		left, err := os.ReadDir(workspace)
		require.NoError(u, err)
		assert.Empty(u, left)

		id = u.ids()[0]
		require.NoError(u, survivor.Process.Signal(os.Interrupt))
		assert.Equal(u, 9, statusOf(survivor), "the other owner's sandbox was untouched")
		assert.Eventually(u, func() bool { return len(testenv.HostLeftovers(id)) == 0 }, time.Minute, 10*time.Millisecond)
	})
}

func TestTheEngineHasNothingOfTheHosts(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		cmd := u.start("run", provider, "sh", "-c", "echo; sleep 1000")
		processes := testenv.Descendants(cmd.Process.Pid)
		require.Greater(u, len(processes), 2)
		for i, pid := range processes {
			assert.NotContains(u, testenv.ReadProc(pid, "environ"), "dummy-secret")
			// The supervisor, and a helper of gVisor's that only holds descriptors, hear nothing from the guest.
			if i > 0 && isAlive(pid) && !strings.Contains(testenv.ReadProc(pid, "cmdline"), "fd-parking") {
				assert.NotRegexp(u, `Uid:\s+0\s`, testenv.ReadProc(pid, "status"), "%q runs as the host's root",
					testenv.ReadProc(pid, "cmdline"))
			}
		}

		// A dead sandbox is told apart from any exit of its command.
		supervisor, err := os.FindProcess(processes[0])
		require.NoError(u, err)
		require.NoError(u, supervisor.Kill())
		assert.Equal(u, 125, statusOf(cmd))
	})
}

func TestAWritableBindMayHoldNoSetuidFile(t *testing.T) {
	u, dir := newUser(t), t.TempDir()
	tool := filepath.Join(dir, "tool")
	require.NoError(t, os.WriteFile(tool, nil, 0o755))
	require.NoError(t, os.Chmod(tool, fs.ModeSetuid|0o755))
	assert.Contains(t, u.run("run", "--bind", dir+":/w:rw", "true").stderr, "make the bind read-only")
	assert.Zero(t, u.run("run", "--bind", dir+":/w", "true").status)

	dir = t.TempDir()
	require.NoError(t, os.MkdirAll(dir+strings.Repeat("/d", 300), 0o755))
	assert.Contains(t, u.run("run", "--bind", dir+":/w:rw", "true").stderr, "more than 256 directories deep")
}

func TestRuncIsConfined(t *testing.T) {
	got := newUser(t).run("run", "--provider=runc", "sh", "-c",
		"grep -E '^(Seccomp|NoNewPrivs):' /proc/self/status; cat /proc/keys /proc/timer_list 2>/dev/null; unshare -U "+
			"true || echo refused\n"+
			"ulimit -c 0 && grep core /proc/self/limits | tr -s ' '")
	assert.Equal(t, "NoNewPrivs:\t1\nSeccomp:\t2\nrefused\nMax core file size 1 1 bytes \n", got.stdout)
}

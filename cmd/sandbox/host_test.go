//go:build linux

package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testenv"
)

// These look at a sandbox from the host.

func readProc(pid int, name string) string {
	data, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name)) // it may have ended
	return string(data)
}

func descendants(pid int) (all []int) {
	threads, _ := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		for field := range strings.FieldsSeq(readProc(pid, "task/"+thread.Name()+"/children")) {
			child, _ := strconv.Atoi(field)
			all = append(append(all, child), descendants(child)...)
		}
	}
	return all
}

func isAlive(pid int) bool {
	status := readProc(pid, "status")
	return status != "" && !strings.Contains(status, "zombie")
}

// traces lists the cgroups, loop devices and mounts that mention a sandbox.
func traces(id string) (found []string) {
	_ = filepath.WalkDir("/sys/fs/cgroup", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Name() == "sandbox-"+id {
			found = append(found, path)
		}
		return nil
	})
	backing, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, path := range append(backing, "/proc/self/mountinfo") {
		if data, _ := os.ReadFile(path); strings.Contains(string(data), id) {
			found = append(found, path)
		}
	}
	return found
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
		id, processes := u.ids()[0], descendants(victim.Process.Pid)
		require.NotEmpty(u, traces(id))
		survivor := u.start("run", provider, "sh", "-c", "trap 'exit 9' INT; echo; while sleep 0.1; do :; done")

		require.NoError(u, victim.Process.Kill())
		statusOf(victim)
		for _, pid := range processes {
			require.Eventually(u, func() bool { return !isAlive(pid) }, time.Minute, 10*time.Millisecond)
		}
		require.Zero(u, u.run("run", provider, "true").status)
		assert.NotContains(u, u.ids(), id)
		assert.Eventually(u, func() bool { return len(traces(id)) == 0 }, time.Minute, 10*time.Millisecond)
		left, err := os.ReadDir(workspace)
		require.NoError(u, err)
		assert.Empty(u, left)

		id = u.ids()[0]
		require.NoError(u, survivor.Process.Signal(os.Interrupt))
		assert.Equal(u, 9, statusOf(survivor), "the other owner's sandbox was untouched")
		assert.Eventually(u, func() bool { return len(traces(id)) == 0 }, time.Minute, 10*time.Millisecond)
	})
}

func TestTheEngineHasNothingOfTheHosts(t *testing.T) {
	onEachEngine(t, func(u *user, provider string) {
		cmd := u.start("run", provider, "sh", "-c", "echo; sleep 1000")
		processes := descendants(cmd.Process.Pid)
		require.Greater(u, len(processes), 2)
		for i, pid := range processes {
			assert.NotContains(u, readProc(pid, "environ"), "dummy-secret")
			// The supervisor, and a helper of gVisor's that only holds descriptors, hear nothing from the guest.
			if i > 0 && isAlive(pid) && !strings.Contains(readProc(pid, "cmdline"), "fd-parking") {
				assert.NotRegexp(u, `Uid:\s+0\s`, readProc(pid, "status"), "%q runs as the host's root", readProc(pid, "cmdline"))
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
	assert.Contains(t, u.run("run", "--bind", dir+":/w:rw", "true").stderr, "bind the directory read-only")
	assert.Zero(t, u.run("run", "--bind", dir+":/w", "true").status)
}

func TestRuncIsConfined(t *testing.T) {
	got := newUser(t).run("run", "--provider=runc", "sh", "-c",
		"grep -E '^(Seccomp|NoNewPrivs):' /proc/self/status; cat /proc/keys /proc/timer_list 2>/dev/null; unshare -U true || echo refused\n"+
			"ulimit -c 0 && grep core /proc/self/limits | tr -s ' '")
	assert.Equal(t, "NoNewPrivs:\t1\nSeccomp:\t2\nrefused\nMax core file size 1 1 bytes \n", got.stdout)
}

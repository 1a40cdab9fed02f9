//go:build sandbox_hosts && linux

package hosts

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const (
	limits = "--memory 128M --cpus 0.5 --pids 40"
	// overstep passes each of the limits, and prints what came of that.
	overstep = `perl -e '$x .= "x" x 1e6 for 1..600' 2>/dev/null; echo memory $?
		perl -e 'while ($n < 100 and defined($p = fork)) { $p or sleep 99, exit; push @p, $p; $n++ } kill 9, @p; 1 while wait > 0;
			print "processes ", $n < 40 ? "held" : $n, "\n"'`
	held = "memory 137\nprocesses held"
	// writer adds numbered lines to a file for ever.
	writer = `(while echo $((n += 1)) >>/lines; do sleep 0.05; done) >/dev/null 2>&1 </dev/null &`
)

func TestFirstBoot(t *testing.T) {
	require.Equal(t, "systemd cgroup2fs", sh(t, "echo $(cat /proc/1/comm) $(stat -fc %T /sys/fs/cgroup)"))
	t.Run("AsRoot", func(t *testing.T) { inScopes(t, func(s string) string { return s }, "/system.slice") })
	t.Run("AsALoginUser", func(t *testing.T) {
		inScopes(t, loggedIn, "/user.slice/user-1000.slice/user@1000.service/app.slice")
	})
	t.Run("AServiceWithoutDelegation", undelegated)
	t.Run("AppArmor", appArmor)
	t.Run("TheShippedUnit", shippedUnit)
}

// assertCgroupHolds checks the cgroup that a pattern matches, in which a guest has run overstep.
func assertCgroupHolds(t *testing.T, pattern string) {
	said := sh(t, "cd /sys/fs/cgroup"+pattern+"; cat memory.max pids.max cpu.max; grep nr_throttled cpu.stat")
	assert.Regexp(t, `^\d+\n\d+\n50000 100000\nnr_throttled [1-9]`, said)
}

// inScopes checks `sandbox run` for a user whose own unit is not delegated.
func inScopes(t *testing.T, as func(script string) string, slice string) {
	for _, engine := range []string{"runc", "gvisor"} {
		run := "sandbox run -i --provider " + engine + " " + limits + " -- sh -c " + quote(overstep+"; echo end; cat")
		cmd := exec.CommandContext(t.Context(), "sh", "-c", as(run))
		input, err := cmd.StdinPipe()
		require.NoError(t, err)
		output, err := cmd.StdoutPipe()
		require.NoError(t, err)
		cmd.Stderr = t.Output()
		require.NoError(t, cmd.Start())
		var said []string
		for lines := bufio.NewScanner(output); lines.Scan() && lines.Text() != "end"; {
			said = append(said, lines.Text())
		}
		require.Equal(t, held, strings.Join(said, "\n"), engine)
		assertCgroupHolds(t, slice+"/sandbox-*.scope/sandbox-*")
		assert.Empty(t, sh(t, `find /sys/fs/cgroup -name 'sandbox-*' ! -path '*/sandbox-*.scope*'`), "no slice has one of ours")
		input.Close()
		require.NoError(t, cmd.Wait())
		sh(t, `while find /sys/fs/cgroup -name 'sandbox-*' | grep -q .; do sleep 0.2; done`)
	}

	// One large read can end gVisor itself, and the scope with it.
	said, _ := try(t, as("sandbox run --memory 64M -- dd if=/dev/zero of=/dev/null bs=2G count=1 || echo status $?"))
	assert.Contains(t, said, "status 137")
	assert.Contains(t, said, "memory")
}

func undelegated(t *testing.T) {
	said, _ := try(t, "systemd-run -q --pipe --wait -p User=nobody -p RuntimeDirectory=plain -E SANDBOX_STATE_DIR=/run/plain/s "+
		"sandbox run --cpus 1 true")
	assert.Contains(t, said, "is not delegated")
	assert.Contains(t, said, "set Delegate=yes")
}

// restriction stands for what Ubuntu puts on a program that makes a user namespace: all is allowed but to mount.
const restriction = `profile restricted flags=(attach_disconnected) {
	capability, network, signal, unix, ptrace, dbus, /{,**} rwlkm, /** pix, deny mount,
}`

func appArmor(t *testing.T) {
	sh(t, "echo "+quote(restriction)+" | apparmor_parser -r")
	const restricted = "SANDBOX_STATE_DIR=~/'state {of} it' aa-exec -p restricted -- sandbox "
	said, err := try(t, loggedIn(restricted+"run true"))
	require.Error(t, err)
	assert.Contains(t, said, "AppArmor restricts user namespaces here")
	assert.NotContains(t, said, "allow unprivileged user namespaces")
	remedy := regexp.MustCompile("^.*first run `(.*)`").FindStringSubmatch(said)
	require.NotNil(t, remedy, said)
	sh(t, loggedIn(remedy[1]))
	for _, engine := range []string{"gvisor", "runc"} {
		assert.Equal(t, "cured", sh(t, loggedIn(restricted+"run --provider "+engine+" echo cured")))
	}
}

func shippedUnit(t *testing.T) {
	sh(t, "mkdir /etc/sandbox; echo 'SANDBOX_OPTIONS="+limits+"' >/etc/sandbox/environment")
	defer func() {
		if t.Failed() {
			t.Log(sh(t, "journalctl -u sandbox"))
		}
	}()
	sh(t, "systemd-sysusers; systemctl enable --now sandbox")
	assert.Equal(t, "sandbox", sh(t, "ps -o user= -p $(systemctl show --value -p MainPID sandbox)"))
	g := openGuest(t, "")
	assert.Equal(t, held, g.run(t, overstep))
	assertCgroupHolds(t, "/system.slice/sandbox.service/sandbox-*")

	g.run(t, writer)
	for _, ending := range []string{"restart sandbox", "stop sandbox; systemctl start sandbox"} {
		written := countLines(t, g)
		sh(t, "systemctl "+ending)
		g = assertGoesOn(t, g.ID, written)
	}

	written := countLines(t, g)
	sh(t, "systemctl kill -s KILL sandbox; systemctl restart sandbox")
	g = openGuest(t, g.ID)
	assert.Contains(t, g.run(t, "true"), "has only its files")
	assert.GreaterOrEqual(t, countLines(t, g), written, "a crash costs the processes, and no file")

	g.run(t, ": >/lines; "+writer)
	require.NoError(t, os.WriteFile(beforeReboot, fmt.Append(nil, g.ID, " ", countLines(t, g)), 0o600))
}

// beforeReboot has the guest that is still writing when the first boot ends, and how far it had come.
const beforeReboot = "/root/before-reboot"

func TestSecondBoot(t *testing.T) {
	var id string
	var written int
	_, err := fmt.Sscan(sh(t, "cat "+beforeReboot), &id, &written)
	require.NoError(t, err)
	assertGoesOn(t, id, written)
}

// countLines returns how many lines the writer has written, and checks that none is missing.
func countLines(t *testing.T, g guest) int {
	lines := strings.Fields(g.run(t, "until [ -s /lines ]; do sleep 0.1; done; cat /lines"))
	for i, line := range lines {
		require.Equal(t, strconv.Itoa(i+1), line)
	}
	return len(lines)
}

// assertGoesOn checks that a guest has the lines that it had, and that its writer still runs.
func assertGoesOn(t *testing.T, id string, written int) guest {
	g := openGuest(t, id)
	now := countLines(t, g)
	assert.GreaterOrEqual(t, now, written)
	assert.Equal(t, "more", g.run(t, fmt.Sprintf("for i in $(seq 100); do grep -qx %d /lines && echo more && break; sleep 0.2; done", now+1)))
	return g
}

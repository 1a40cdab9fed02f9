package sshtest

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// Banner is what each login prints, on standard output, before its command runs.
const Banner = "Welcome to box.\nNo mail"

// Options describe the machine and the line to it.
type Options struct {
	// Bin is put first on the PATH of a login.
	Bin string
	// RoundTrip is the delay that the line adds.
	RoundTrip time.Duration
	// CutWithin, if set, cuts each connection at some time within so long, once it has carried more than a login.
	CutWithin time.Duration
}

// A Machine is an sshd that lets in root.
type Machine struct {
	*Line
	// Command runs a program on the machine.
	Command []string
	// StateDir and MemoryDir are those of a `sandbox` there.
	StateDir, MemoryDir string
	// mark is a variable that each login has.
	mark string
}

const serverConfig = `ListenAddress 127.0.0.1:22
HostKey %[1]s/host
AuthorizedKeysFile %[1]s/user.pub
PidFile none
StrictModes no
UsePAM no
PasswordAuthentication no
KexAlgorithms curve25519-sha256
MaxStartups 200
LogLevel FATAL
SetEnv PATH=%[2]s SANDBOX_STATE_DIR=%[3]s SANDBOX_MEMORY_DIR=%[4]s SANDBOX_TEST_MACHINE=%[1]s %[5]s
`

const clientConfig = `Host box
HostName 127.0.0.1
Port 2222
User root
IdentityFile %[1]s/user
IdentitiesOnly yes
IdentityAgent none
UserKnownHostsFile %[1]s/known
StrictHostKeyChecking accept-new
BatchMode yes
LogLevel ERROR
`

// boot runs in new mount and network namespaces. sshd needs a user and a directory that this machine may lack.
const boot = `
	ip link set lo up
	mount -t tmpfs tmpfs /run
	mkdir /run/sshd
	mount --bind "$0/passwd" /etc/passwd
	echo booted
	exec "$1" -D -e -f "$0/sshd_config"`

// Start boots a machine, which ends with the test.
func Start(t testing.TB, opts Options) *Machine {
	testenv.NeedRoot(t)
	dir := testenv.TempDir(t)
	m := &Machine{StateDir: testenv.TempDir(t), MemoryDir: testenv.MemoryDir(t)}
	path := strings.Join([]string{opts.Bin, filepath.Dir(testenv.Tool(t, "runsc")), os.Getenv("PATH")}, ":")
	var passedOn []string
	for _, name := range []string{"SANDBOX_KERNEL", "SANDBOX_BOOT_TIMEOUT", "SANDBOX_FIRECRACKER_WITHOUT_SECCOMP"} {
		if value := os.Getenv(name); value != "" {
			passedOn = append(passedOn, name+"="+value)
		}
	}
	for name, text := range map[string]string{
		"sshd_config": fmt.Sprintf(serverConfig, dir, path, m.StateDir, m.MemoryDir, strings.Join(passedOn, " ")),
		"ssh_config":  fmt.Sprintf(clientConfig, dir),
		"passwd":      "root:*:0:0::" + dir + ":/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n",
		".bashrc":     fmt.Sprintf("printf %%s '%s'\n", Banner),
	} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644))
	}
	for _, key := range []string{"host", "user"} {
		keygen := exec.CommandContext(t.Context(), "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
		keygen.Dir = dir
		require.NoError(t, keygen.Run())
	}

	sshd := exec.CommandContext(context.WithoutCancel(t.Context()), "sh", "-ec", boot, dir, testenv.Tool(t, "sshd"))
	sshd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS | syscall.CLONE_NEWNET}
	sshd.Stderr = os.Stderr
	said, err := sshd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, sshd.Start())
	m.mark = "SANDBOX_TEST_MACHINE=" + dir
	t.Cleanup(func() {
		assert.NoError(t, sshd.Process.Kill())
		_ = sshd.Wait() // it was killed
		m.shutDown(t)
	})
	_, err = bufio.NewReader(said).ReadString('\n')
	require.NoError(t, err)

	namespace := fmt.Sprintf("/proc/%d/ns/net", sshd.Process.Pid)
	m.Line = startLine(t, namespace, opts)
	m.Command = []string{"nsenter", "--net=" + namespace, "ssh", "-F", filepath.Join(dir, "ssh_config"), "box"}
	return m
}

// Processes returns the processes of all logins, with all that those have started.
func (m *Machine) Processes() (pids []int) {
	all, _ := filepath.Glob("/proc/[0-9]*") // the pattern is valid
	for _, dir := range all {
		pid, _ := strconv.Atoi(filepath.Base(dir))
		if slices.Contains(strings.Split(testenv.ReadProc(pid, "environ"), "\x00"), m.mark) {
			pids = append(append(pids, pid), testenv.Descendants(pid)...)
		}
	}
	slices.Sort(pids)
	return slices.Compact(pids)
}

// shutDown asks what the logins have left running to end, and waits for that.
func (m *Machine) shutDown(t testing.TB) {
	for _, pid := range m.Processes() {
		_ = syscall.Kill(pid, syscall.SIGTERM) // it may have ended
	}
	assert.Eventually(t, func() bool { return len(m.Processes()) == 0 }, 2*time.Minute, 20*time.Millisecond)
}

package providertest

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/provider"
)

// machineCases check what real programs expect of a Linux machine, and find in a default Docker container.
var machineCases = slices.Concat([]testCase{
	newCase("ItsLimitsAreShown", shownLimits, provider.VisibleLimits, provider.MemoryLimit, provider.Resize),
	newCase("SharedMemoryFollowsTheLimit", sharedMemorySize, provider.Subprocesses, provider.MemoryLimit),
	newCase("AnyUserHasLowPortsAndPing", lowPorts, provider.Ports, provider.Users),
	newCase("NamesLookOrdinary", ordinaryNames, provider.Egress, provider.Ports),
	newCase("AnInterruptPassesWhatIsTypedAhead", typedAhead, provider.Terminals),
	newCase("ARawTerminalGetsEveryKey", rawKeys, provider.Terminals),
	newCase("SoItDoesOnTheGuestsOwnTerminals", typedAheadInside, provider.LinuxKernel),
	newCase("ARefusalIsReportedWithoutAPolicy", reportedRefusal, provider.Egress),
	newCase("EveryClientTrustsTheGateway", trustedGateway, provider.Egress, provider.Subprocesses),
}, withPersistence(provider.Filesystem,
	newCase("TheAuthorityIsInNoSnapshot", unsavedAuthority, provider.Egress, provider.Subprocesses),
), withPersistence(provider.Memory,
	newCase("ItIsTheSameAfterAMemoryResume", sameAfterResume, provider.VisibleLimits, provider.Resize, provider.Users),
))

// assertShownMemory checks the places where runtimes read their memory limit, and the size of the shared memory.
func (b testSandbox) assertShownMemory(limit int64) {
	b.Helper()
	assert.Regexp(b, fmt.Sprintf(`^MemTotal: +%d kB\n`, limit>>10), b.read("/proc/meminfo"))
	assert.Equal(b, fmt.Sprint(limit), b.output(guest("cat", "/sys/fs/cgroup/memory.max")))
	assert.Equal(b, fmt.Sprint(limit/8*7), b.output(guest("size", "/dev/shm")))
}

// shownLimits checks that programs find the sandbox's limits, and not the host's or the engine's.
func shownLimits(e *env) {
	limits := sandbox.Limits{Memory: 256 << 20}
	if e.caps.Has(provider.CPULimit) {
		limits.CPUs = 1
	}
	b := e.create(sandbox.Spec{Limits: limits})
	b.assertShownMemory(256 << 20)
	assert.Regexp(e, `(?m) /sys/fs/cgroup.* - cgroup2? `, b.output(guest("cat", "/proc/self/mountinfo")),
		"Java looks no further without this")
	b.stderrOfFailure(guest("write", "/sys/fs/cgroup/memory.max", "max"))

	release := b.holdMemory("100")
	b.eventually("the memory in use is shown", func() bool {
		var available int
		_, line, _ := strings.Cut(b.read("/proc/meminfo"), "MemAvailable:")
		_, err := fmt.Sscan(line, &available)
		return err == nil && available <= 156<<10
	})
	release()

	b.resize(sandbox.Limits{Memory: 128 << 20})
	b.assertShownMemory(128 << 20)
	if limits.CPUs == 0 {
		return
	}
	assert.Equal(e, "1", b.output(shell("grep -c ^processor /proc/cpuinfo")))
	assert.Regexp(e, `^\d+$`, b.output(guest("cat", "/sys/devices/system/cpu/online")))
	b.resize(sandbox.Limits{CPUs: 0.5})
	assert.Equal(e, "50000 100000", b.output(guest("cat", "/sys/fs/cgroup/cpu.max")))
}

// sharedMemorySize checks that /dev/shm holds more than a runtime's usual 64 MiB, and that a resize costs it no file.
func sharedMemorySize(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 256 << 20}})
	b.output(guest("fill", "/dev/shm/block", "80"))
	if e.caps.Has(provider.Resize) {
		b.resize(sandbox.Limits{Memory: 192 << 20})
	}
	assert.EqualValues(e, 80<<20, b.lstat("/dev/shm/block").Size)
}

// assertDockersSysctls checks what a user other than root may do with the network.
func (b testSandbox) assertDockersSysctls() {
	b.Helper()
	for _, cmd := range []sandbox.Cmd{guest("listen", "tcp", "127.0.0.1:80"), guest("ping")} {
		cmd.User = "app"
		b.output(cmd)
	}
}

func lowPorts(e *env) { e.createDefault().assertDockersSysctls() }

// ordinaryNames checks the answers of the guest's name server.
func ordinaryNames(e *env) {
	b := e.create(sandbox.Spec{Egress: egress.Policy{Allow: []string{"db.test:5432"}}})
	address := netip.MustParseAddr(b.output(guest("lookup", "A", "db.test")))
	assert.True(e, address.IsGlobalUnicast() && !address.IsPrivate(), address)
	assert.False(e, netip.MustParsePrefix("198.18.0.0/15").Contains(address), "many tools count that range as private")
	assert.Equal(e, "127.0.0.1", b.output(guest("lookup", "A", "app.localhost")))
	b.stderrOfFailure(guest("lookup", "A", "db.invalid"))

	assert.Equal(e, "db.test. 5432", b.output(guest("lookup", "SRV", "_postgresql._tcp.db.test")))
	assert.Equal(e, longText, b.output(guest("lookup", "TXT", "db.test")))
	b.stderrOfFailure(guest("lookup", "TXT", "unlisted.test"))
	b.stderrOfFailure(guest("lookup", "SRV", "_postgresql._tcp.unlisted.test"))
	b.awaitDenial("unlisted.test", egress.NotAllowed)
	assert.NotContains(e, e.recorder.lookedUp.String(), "unlisted")
}

// rawKeys checks that Ctrl-C is a key like any other to a program that has turned signals off, as an editor does.
func rawKeys(e *env) {
	cmd := shell(`stty raw -echo; echo start; dd bs=1 count=3 2>/dev/null | od -An -tx1`)
	cmd.Terminal = &sandbox.WindowSize{Rows: 24, Cols: 80}
	cmd.OpenStdin = true
	b := e.createDefault()
	p, out := b.startAndAwait(cmd)
	require.NoError(e, p.Input(e.ctx, []byte("\x03\x1aa")))
	assert.Zero(e, b.wait(p).Exit)
	assert.Contains(e, out.String(), "03 1a 61")
}

// typedAhead checks that Ctrl-C stops a command that has not read what was typed before, and discards that.
func typedAhead(e *env) {
	cmd := shell(`trap : INT; guest hang sleep; read -r line; echo "read $line."`)
	cmd.Terminal = &sandbox.WindowSize{Rows: 24, Cols: 80}
	cmd.OpenStdin = true
	b := e.createDefault()
	p, out := b.startAndAwait(cmd)
	for _, keys := range []string{"first\n", "second\nthird\n\x03later\n"} {
		require.NoError(e, p.Input(e.ctx, []byte(keys)))
	}
	b.wait(p)
	assert.Contains(e, out.String(), "read later.")
}

func typedAheadInside(e *env) {
	assert.Equal(e, "signal: interrupt", e.createDefault().output(guest("type-ahead")))
}

// reportedRefusal checks [sandbox.Config.ReportRefusals], and that a policy can still follow.
func reportedRefusal(e *env) {
	mock, requests := e.startEchoServer()
	m := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, ReportRefusals: true})
	b := e.createIn(m, sandbox.Spec{Image: e.fetchImage(mock)})
	b.stderrOfFailure(fetch("https://api.test"))
	b.awaitDenial("api.test", egress.NoPolicy)
	assert.Empty(e, requests.String())

	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), InspectAll: true}
	require.NoError(e, b.SetEgress(e.ctx, policy))
	assert.Equal(e, "200 api.test [] ", b.output(fetch("https://api.test")))
}

// sameAfterResume checks what the kernel keeps beside a guest's memory and files.
func sameAfterResume(e *env) {
	source := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 256 << 20}})
	if e.caps.Has(provider.Egress) {
		mock := e.startTCPMock(func(conn net.Conn) { _, _ = io.Copy(io.Discard, conn) })
		require.NoError(e, source.SetEgress(e.ctx, egress.Policy{
			Allow: []string{"db.test:5432"}, Routes: []egress.Route{{Host: "db.test:5432", Address: mock}},
		}))
		source.startAndAwait(guest("linger", "db.test:5432"))
		source.startAndAwait(guest("follow-links"))
	}
	source.write("/index", strings.Repeat(" ", 4096))
	holder := guest("lock", "/index", "mapped")
	holder.OpenStdin = true
	p, _ := source.startAndAwait(holder)

	b := source.fork(1, sandbox.ForkOptions{Memory: true})[0]
	assert.Contains(e, b.stderrOfFailure(guest("lock", "/index")), "temporarily unavailable",
		"a process keeps its lock on a file that it has mapped")
	resumed, out := b.attach(p.ID(), 0)
	require.NoError(e, resumed.Input(e.ctx, []byte("alive")))
	require.NoError(e, resumed.CloseInput(e.ctx))
	assert.Zero(e, b.wait(resumed).ExitCode)
	assert.Equal(e, "start\nalive", out.String())
	b.output(guest("lock", "/index"))

	b.assertDockersSysctls()
	b.assertShownMemory(256 << 20)
	b.resize(sandbox.Limits{Memory: 128 << 20})
	b.assertShownMemory(128 << 20)
}

package providertest

import (
	"strconv"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var limitCases = []testCase{
	newCase("Memory", memoryLimit, provider.MemoryLimit),
	newCase("SharedMemory", sharedMemory, provider.MemoryLimit, provider.Subprocesses),
	newCase("MemoryOfManyProcesses", memoryOfMany, provider.MemoryLimit, provider.Subprocesses),
	newCase("OneLargeRead", oneLargeRead, provider.MemoryLimit, provider.Subprocesses),
	newCase("MemoryCountsOnce", memoryCountsOnce, provider.MemoryLimit, provider.Subprocesses),
	{
		"FilesAreNotMemory", filesAreNotMemory,
		[]provider.Feature{provider.MemoryLimit, provider.Subprocesses}, provider.Filesystem,
	},
	{"AResumeCanAddLimits", limitsAtResume, []provider.Feature{provider.Growth, provider.ProcessLimit}, provider.Memory},
	newCase("CPU", cpuLimit, provider.CPULimit),
	newCase("Disk", diskLimit, provider.DiskLimit),
	newCase("Commands", commandLimit, provider.ProcessLimit),
	newCase("Forks", forkLimit, provider.ProcessLimit, provider.Subprocesses),
	newCase("InfoSaysWhatIsEnforced", reportedLimits),
}

// outputInt runs a command that must print an integer, and returns the integer.
func (b testSandbox) outputInt(cmd sandbox.Cmd) int {
	n, err := strconv.Atoi(b.output(cmd))
	require.NoError(b, err)
	return n
}

// memoryLimit checks that a command that passes the memory limit is killed, and that the sandbox goes on.
func memoryLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 256 << 20}})
	for range 2 {
		assert.Equal(e, "allocated", b.output(guest("alloc", "128")))
		result := b.run(guest("alloc", "1024"))
		assert.True(e, result.OutOfMemory, "%+v", result.Exit)
		assert.Equal(e, sandbox.SIGKILL, result.Signal)
	}
	assert.False(e, b.run(guest("exit", "137")).OutOfMemory)
}

// cpuLimit checks that the CPU limit is shown to the guest, and enforced.
func cpuLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{CPUs: 1}})
	assert.Equal(e, 1, b.outputInt(guest("nproc")))

	e.create(sandbox.Spec{Limits: sandbox.Limits{CPUs: 0.25}}).assertThrottled()
}

// assertThrottled checks that a spinning command gets less than half a processor. It uses the host's count, since a
// guest's kernel may count the time that it was throttled as work. A busy machine can only lower the share, so this
// is not a test of speed.
func (b testSandbox) assertThrottled() {
	began := time.Now()
	before := b.usage().CPU
	b.output(guest("burn", "1000"))
	used := b.usage().CPU - before
	assert.Positive(b, used)
	assert.Less(b, used, time.Since(began)/2)
}

// diskLimit checks that writes fail at the disk limit, even to a deleted file, and that freed space can be used
// again.
func diskLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Disk: 16 << 20}})
	for _, path := range []string{"/big", "/tmp/big"} {
		assert.Contains(e, b.stderrOfFailure(guest("fill", path, "32")), "no space left")
		require.NoError(e, b.files.Remove(e.ctx, path))
	}
	assert.Contains(e, b.stderrOfFailure(guest("fill", "/big", "32", "nameless")), "no space left")

	b.eventually("the space is free again", func() bool {
		return b.run(guest("fill", "/big", "8", "nameless")).ExitCode == 0
	})
	b.write("/kept", "old")
	assert.ErrorIs(e, b.files.WriteFile(e.ctx, "/kept", make([]byte, 32<<20), 0), sandbox.ErrNoSpace)
	assert.Equal(e, "old", b.read("/kept"))
}

// commandLimit checks that Start fails at the process limit, and works again when processes have ended.
func commandLimit(e *env) {
	const most = 16
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Processes: most}})
	idle := guest("hang", "sleep")
	if e.caps.Has(provider.Subprocesses) {
		idle = sandbox.Cmd{Args: []string{"sleep", "1000"}} // sleep has only one thread
	}
	var running []*sandbox.Process
	for {
		p, err := b.Start(e.ctx, idle)
		if err != nil {
			require.ErrorIs(e, err, sandbox.ErrLimit)
			break
		}
		running = append(running, p)
		require.LessOrEqual(e, len(running), 2*most)
	}
	assert.GreaterOrEqual(e, len(running), most/2)
	for _, p := range running {
		require.NoError(e, p.Kill(e.ctx))
		b.wait(p)
	}
	assert.Equal(e, "ok", b.output(guest("echo", "ok")))
}

// forkLimit checks that a command's children count against the process limit, and that a timeout ends a fork bomb.
func forkLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Processes: 64}})
	assert.InDelta(e, 60, b.outputInt(guest("fork", "500")), 16)
	assert.LessOrEqual(e, b.outputInt(guest("fork-past-limit", "500")), 128, "a command cannot lift the limit")

	bomb := shell("echo start; f() { while :; do f & done; }; f 2>/dev/null & exec sleep 1000")
	assert.True(e, b.runUntilOutput(bomb).TimedOut)
	assert.Equal(e, "ok", b.output(guest("echo", "ok")))
}

// reportedLimits checks that Info lists exactly the limits that are enforced.
func reportedLimits(e *env) {
	info := e.createDefault().Info()
	defaults := sandbox.DefaultLimits()
	for feature, enforced := range map[provider.Feature]bool{
		provider.MemoryLimit: info.Limits.Memory == defaults.Memory, provider.CPULimit: info.Limits.CPUs == defaults.CPUs,
		provider.ProcessLimit: info.Limits.Processes == defaults.Processes,
		provider.DiskLimit:    info.Limits.Disk == defaults.Disk,
	} {
		assert.Equal(e, e.caps.Has(feature), enforced, feature)
		if !enforced {
			assert.Contains(e, info.Unenforced, feature)
		}
	}
	none := sandbox.Limits{
		Memory:    sandbox.Unlimited,
		CPUs:      sandbox.Unlimited,
		Processes: sandbox.Unlimited,
		Disk:      sandbox.Unlimited,
	}
	b := e.create(sandbox.Spec{Limits: none})
	assert.Zero(e, b.Info().Limits)
	b.output(guest("write", "/file", "x"))
}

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
	needing("Memory", memoryLimit, provider.MemoryLimit),
	needing("SharedMemory", sharedMemory, provider.MemoryLimit, provider.Subprocesses),
	needing("MemoryOfManyProcesses", memoryOfMany, provider.MemoryLimit, provider.Subprocesses),
	needing("OneLargeRead", oneLargeRead, provider.MemoryLimit, provider.Subprocesses),
	needing("MemoryCountsOnce", memoryCountsOnce, provider.MemoryLimit, provider.Subprocesses),
	{
		"FilesAreNotMemory", filesAreNotMemory,
		[]provider.Feature{provider.MemoryLimit, provider.Subprocesses}, provider.Filesystem,
	},
	{"AResumeCanAddLimits", limitsAtResume, []provider.Feature{provider.Growth, provider.ProcessLimit}, provider.Memory},
	needing("CPU", cpuLimit, provider.CPULimit),
	needing("Disk", diskLimit, provider.DiskLimit),
	needing("Commands", commandLimit, provider.ProcessLimit),
	needing("Forks", forkLimit, provider.ProcessLimit, provider.Subprocesses),
	needing("InfoSaysWhatIsEnforced", reportedLimits),
}

func (b box) number(cmd sandbox.Cmd) int {
	n, err := strconv.Atoi(b.output(cmd))
	require.NoError(b, err)
	return n
}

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

func cpuLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{CPUs: 1}})
	assert.Equal(e, 1, b.number(guest("nproc")))

	e.create(sandbox.Spec{Limits: sandbox.Limits{CPUs: 0.25}}).assertThrottled()
}

// assertThrottled goes by the host's count, since a guest's kernel may take its waits for work.
// A busy machine can only lower the share, so this is not a test of speed.
func (b box) assertThrottled() {
	began, before := time.Now(), b.usage().CPU
	b.output(guest("burn", "1000"))
	used := b.usage().CPU - before
	assert.Positive(b, used)
	assert.Less(b, used, time.Since(began)/2)
}

func diskLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Disk: 16 << 20}})
	for _, path := range []string{"/big", "/tmp/big"} {
		assert.Contains(e, b.failure(guest("fill", path, "32")), "no space left")
		require.NoError(e, b.files.Remove(e.ctx, path))
	}
	assert.Contains(e, b.failure(guest("fill", "/big", "32", "nameless")), "no space left")

	b.eventually("the space is free again", func() bool { return b.run(guest("fill", "/big", "8", "nameless")).ExitCode == 0 })
	b.write("/kept", "old")
	assert.ErrorIs(e, b.files.WriteFile(e.ctx, "/kept", make([]byte, 32<<20), 0), sandbox.ErrNoSpace)
	assert.Equal(e, "old", b.read("/kept"))
}

func commandLimit(e *env) {
	const most = 16
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Processes: most}})
	idle := guest("hang", "sleep")
	if e.caps.Has(provider.Subprocesses) {
		idle = sandbox.Cmd{Args: []string{"sleep", "1000"}} // it has one thread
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

func forkLimit(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Processes: 64}})
	assert.InDelta(e, 60, b.number(guest("fork", "500")), 16)
	assert.LessOrEqual(e, b.number(guest("fork-past-limit", "500")), 128, "a command cannot lift the limit")

	bomb := shell("echo start; f() { while :; do f & done; }; f 2>/dev/null & exec sleep 1000")
	assert.True(e, b.untilItSpeaks(bomb).TimedOut)
	assert.Equal(e, "ok", b.output(guest("echo", "ok")))
}

func reportedLimits(e *env) {
	info, defaults := e.plain().Info(), sandbox.DefaultLimits()
	for feature, enforced := range map[provider.Feature]bool{
		provider.MemoryLimit: info.Limits.Memory == defaults.Memory, provider.CPULimit: info.Limits.CPUs == defaults.CPUs,
		provider.ProcessLimit: info.Limits.Processes == defaults.Processes, provider.DiskLimit: info.Limits.Disk == defaults.Disk,
	} {
		assert.Equal(e, e.caps.Has(feature), enforced, feature)
		if !enforced {
			assert.Contains(e, info.Unenforced, feature)
		}
	}
	none := sandbox.Limits{Memory: sandbox.Unlimited, CPUs: sandbox.Unlimited, Processes: sandbox.Unlimited, Disk: sandbox.Unlimited}
	b := e.create(sandbox.Spec{Limits: none})
	assert.Zero(e, b.Info().Limits)
	b.output(guest("write", "/file", "x"))
}

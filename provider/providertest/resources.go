package providertest

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
)

var resourceCases = []testCase{
	newCase("UsageFollowsTheWorkload", usage),
	newCase("LimitsShrinkAndComeBack", resize, provider.Resize),
	newCase("LimitsGrow", growth, provider.Growth),
	newCase("TheLargestGivesWay", memoryPressure, provider.MemoryLimit),
	newCase("ANeighbourIsUnharmed", hostileNeighbour, provider.MemoryLimit, provider.ProcessLimit, provider.DiskLimit),
	{"ASnapshotKeepsTheNewSize", resizedSnapshot, []provider.Feature{provider.Resize}, provider.Memory},
}

const mebibyte = 1 << 20

func (b testSandbox) usage() sandbox.Usage {
	b.Helper()
	usage, err := b.Usage(b.ctx)
	require.NoError(b, err)
	return usage
}

// holdMemory starts a command that holds some MiB of memory until release is called.
func (b testSandbox) holdMemory(mebibytes string) (release func() sandbox.Result) {
	cmd := guest("alloc", mebibytes, "hold")
	cmd.OpenStdin = true
	p, _ := b.startAndAwait(cmd)
	return func() sandbox.Result {
		require.NoError(b, p.CloseInput(b.ctx))
		return b.wait(p)
	}
}

// usage checks that Usage follows the workload's memory, disk and processor time.
func usage(e *env) {
	b := e.createDefault()
	if _, err := b.Usage(e.ctx); errors.Is(err, errors.ErrUnsupported) && !e.caps.Has(provider.MemoryLimit) {
		return // measuring is optional where nothing is limited
	}
	before := b.usage()
	b.output(guest("fill", "/big", "16"))
	release := b.holdMemory("96")
	defer release()
	during := b.usage()
	assert.InDelta(e, 150, (during.Memory-before.Memory)/mebibyte, 80)
	if e.caps.Has(provider.DiskLimit) {
		assert.InDelta(e, 17, (during.Disk-before.Disk)/mebibyte, 2)
	}
	if e.caps.Has(provider.Subprocesses) {
		if e.caps.Has(provider.MemoryLimit) && e.Provider.Isolation() == provider.Container {
			// Empty files take only the host kernel's memory.
			b.output(shell("i=0; while [ $i -lt 10000 ]; do : >/dev/shm/$i; i=$((i+1)); done"))
			assert.Greater(e, b.usage().Memory, during.Memory+2*mebibyte)
		}
		b.startAndAwait(guest("hang", "spin"))
		e.eventually("processor time is counted", func() bool { return b.usage().CPU > during.CPU+100*time.Millisecond })
	}
}

func (b testSandbox) resize(limits sandbox.Limits) {
	b.Helper()
	require.NoError(b, b.Resize(b.ctx, limits))
}

// resize checks that limits can be lowered and raised again, but not below what the workload holds.
func resize(e *env) {
	limits := sandbox.Limits{Memory: 384 * mebibyte}
	b := e.create(sandbox.Spec{Limits: limits})
	release := b.holdMemory("192")
	assert.ErrorIs(e, b.Resize(e.ctx, sandbox.Limits{Memory: 64 * mebibyte}), sandbox.ErrLimit)
	assert.Equal(e, limits.Memory, b.Info().Limits.Memory)
	assert.Zero(e, release().ExitCode, "a refusal costs the workload nothing")

	e.eventually("the memory is free", func() bool {
		return b.Resize(e.ctx, sandbox.Limits{Memory: 64 * mebibyte}) == nil
	})
	assert.EqualValues(e, 64*mebibyte, b.Info().Limits.Memory)
	assert.Less(e, b.usage().Memory, int64(192*mebibyte), "the host has it back")
	assert.True(e, b.run(guest("alloc", "256")).OutOfMemory)
	b.resize(limits)
	assert.Equal(e, "allocated", b.output(guest("alloc", "256")))

	for _, bad := range []sandbox.Limits{{Memory: sandbox.Unlimited}, {Memory: 1}, {Disk: 1 << 30}, {Processes: 50}} {
		assert.ErrorIs(e, b.Resize(e.ctx, bad), sandbox.ErrInvalid, "%+v", bad)
	}
	if e.caps.Has(provider.CPULimit) {
		processors := b.outputInt(guest("nproc"))
		b.resize(sandbox.Limits{CPUs: 0.25})
		assert.Equal(e, 1, b.outputInt(guest("nproc")))
		b.assertThrottled()
		b.resize(sandbox.Limits{CPUs: sandbox.DefaultLimits().CPUs})
		assert.Equal(e, processors, b.outputInt(guest("nproc")))
	}
}

// growth checks that limits can be raised past their first values, also for a running command.
func growth(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 64 * mebibyte}})
	b.resize(sandbox.Limits{Memory: 512 * mebibyte})
	assert.Equal(e, "allocated", b.output(guest("alloc", "384")))
	if !e.caps.Has(provider.CPULimit) {
		return
	}
	processors := b.outputInt(guest("nproc"))
	b = e.create(sandbox.Spec{Limits: sandbox.Limits{CPUs: 1}})
	if e.Provider.Isolation() == provider.MicroVM {
		assert.ErrorIs(e, b.Resize(e.ctx, sandbox.Limits{CPUs: 2}), errors.ErrUnsupported)
		return
	}
	early := shell("echo start; read line; exec guest nproc")
	early.OpenStdin = true
	if e.caps.Has(provider.Users) {
		early.User = "app"
	}
	p, out := b.startAndAwait(early)
	b.resize(sandbox.Limits{CPUs: sandbox.DefaultLimits().CPUs})
	require.NoError(e, p.CloseInput(e.ctx))
	b.wait(p)
	assert.Equal(e, fmt.Sprintf("start\n%d\n", processors), out.String(), "what was running gets the processors too")
}

// resizedSnapshot checks that a fork with memory has the resized limit, and can be resized back.
func resizedSnapshot(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 256 * mebibyte}})
	b.resize(sandbox.Limits{Memory: 64 * mebibyte})
	fork := b.fork(1, sandbox.ForkOptions{Memory: true})[0]
	assert.EqualValues(e, 64*mebibyte, fork.Info().Limits.Memory)
	assert.True(e, fork.run(guest("alloc", "160")).OutOfMemory)
	fork.resize(sandbox.Limits{Memory: 256 * mebibyte})
	assert.Equal(e, "allocated", fork.output(guest("alloc", "160")))
}

// memoryPressure checks that the largest sandbox is ended when all together pass the manager's budget.
func memoryPressure(e *env) {
	m := e.openWith(e.T, sandbox.Config{
		StateDir: e.stateDir,
		Budget:   sandbox.Budget{Memory: 512 * mebibyte, Overcommit: 8},
	})
	spec := sandbox.Spec{Limits: sandbox.Limits{Memory: 1024 * mebibyte}}
	small := e.createIn(m, spec)
	large := e.createIn(m, spec)
	release := small.holdMemory("32")
	cmd := guest("alloc", "768", "hold")
	cmd.OpenStdin = true
	if e.caps.Remote {
		assert.Zero(e, large.holdMemory("768")().ExitCode, "it takes none of this machine's memory")
	} else {
		err := large.execError(cmd)
		assert.ErrorIs(e, err, sandbox.ErrDead)
		assert.ErrorIs(e, err, sandbox.ErrOutOfMemory)
	}
	assert.Zero(e, release().ExitCode)
}

// hostileNeighbour checks that a sandbox that strains every limit does not disturb another sandbox.
func hostileNeighbour(e *env) {
	limits := sandbox.Limits{Memory: 128 * mebibyte, Disk: 32 * mebibyte, Processes: 64}
	flood := guest("flood", "2000000000")
	flood.Stdout = io.Discard
	hogs := []sandbox.Cmd{guest("alloc", "4096"), guest("fill", "/big", "4096"), guest("flood", "2000000000"), flood}
	if e.caps.Has(provider.Subprocesses) {
		hogs = append(hogs, shell("f() { while :; do f & done; }; f 2>/dev/null & exec sleep 1000"))
	}
	neighbour := e.create(sandbox.Spec{Limits: limits})
	hostile := e.create(sandbox.Spec{Limits: limits})
	release := neighbour.holdMemory("32")

	hogCtx, stop := context.WithCancel(e.ctx)
	var hogsRunning sync.WaitGroup
	for _, hog := range hogs {
		hogsRunning.Go(func() {
			for hogCtx.Err() == nil && hostile.Err() == nil {
				_, _ = hostile.Exec(hogCtx, hog) // only the neighbour's results matter
				time.Sleep(10 * time.Millisecond)
			}
		})
	}
	for range e.scaled(5, 100) {
		time.Sleep(200 * time.Millisecond)
		neighbour.output(guest("fill", "/mine", "8"))
		if usage, err := hostile.Usage(e.ctx); err == nil {
			assert.Less(e, usage.Memory, int64(512*mebibyte))
			assert.LessOrEqual(e, usage.Disk, limits.Disk)
		}
	}
	stop()
	require.NoError(e, hostile.Close())
	hogsRunning.Wait()
	assert.Zero(e, release().ExitCode)
}

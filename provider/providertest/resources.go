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
	needing("UsageFollowsTheWorkload", usage),
	needing("LimitsShrinkAndComeBack", resize, provider.Resize),
	needing("LimitsGrow", growth, provider.Growth),
	needing("TheLargestGivesWay", memoryPressure, provider.MemoryLimit),
	needing("ANeighbourIsUnharmed", hostileNeighbour, provider.MemoryLimit, provider.ProcessLimit, provider.DiskLimit),
	{"ASnapshotKeepsTheNewSize", resizedSnapshot, []provider.Feature{provider.Resize}, provider.Memory},
}

const mebibyte = 1 << 20

func (b box) usage() sandbox.Usage {
	b.Helper()
	usage, err := b.Usage(b.ctx)
	require.NoError(b, err)
	return usage
}

// holding has a command keep some memory until release is called.
func (b box) holding(mebibytes string) (release func() sandbox.Result) {
	cmd := guest("alloc", mebibytes, "hold")
	cmd.OpenStdin = true
	p, _ := b.started(cmd)
	return func() sandbox.Result {
		require.NoError(b, p.CloseInput(b.ctx))
		return b.wait(p)
	}
}

func usage(e *env) {
	b := e.plain()
	if _, err := b.Usage(e.ctx); errors.Is(err, errors.ErrUnsupported) && !e.caps.Has(provider.MemoryLimit) {
		return // measuring is optional where nothing is limited
	}
	before := b.usage()
	b.output(guest("fill", "/big", "16"))
	defer b.holding("96")()
	during := b.usage()
	assert.InDelta(e, 150, (during.Memory-before.Memory)/mebibyte, 80)
	if e.caps.Has(provider.DiskLimit) {
		assert.InDelta(e, 17, (during.Disk-before.Disk)/mebibyte, 2)
	}
	if e.caps.Has(provider.Subprocesses) {
		if e.caps.Has(provider.MemoryLimit) && e.Provider.Isolation() == provider.Container { // empty files take only the host kernel's memory
			b.output(shell("i=0; while [ $i -lt 10000 ]; do : >/dev/shm/$i; i=$((i+1)); done"))
			assert.Greater(e, b.usage().Memory, during.Memory+2*mebibyte)
		}
		b.started(guest("hang", "spin"))
		e.eventually("processor time is counted", func() bool { return b.usage().CPU > during.CPU+100*time.Millisecond })
	}
}

func (b box) resize(limits sandbox.Limits) {
	b.Helper()
	require.NoError(b, b.Resize(b.ctx, limits))
}

func resize(e *env) {
	limits := sandbox.Limits{Memory: 384 * mebibyte}
	b := e.create(sandbox.Spec{Limits: limits})
	release := b.holding("192")
	assert.ErrorIs(e, b.Resize(e.ctx, sandbox.Limits{Memory: 64 * mebibyte}), sandbox.ErrLimit)
	assert.Equal(e, limits.Memory, b.Info().Limits.Memory)
	assert.Zero(e, release().ExitCode, "a refusal costs the workload nothing")

	e.eventually("the memory is free", func() bool { return b.Resize(e.ctx, sandbox.Limits{Memory: 64 * mebibyte}) == nil })
	assert.EqualValues(e, 64*mebibyte, b.Info().Limits.Memory)
	assert.Less(e, b.usage().Memory, int64(192*mebibyte), "the host has it back")
	assert.True(e, b.run(guest("alloc", "256")).OutOfMemory)
	b.resize(limits)
	assert.Equal(e, "allocated", b.output(guest("alloc", "256")))

	for _, bad := range []sandbox.Limits{{Memory: sandbox.Unlimited}, {Memory: 1}, {Disk: 1 << 30}, {Processes: 50}} {
		assert.ErrorIs(e, b.Resize(e.ctx, bad), sandbox.ErrInvalid, "%+v", bad)
	}
	if e.caps.Has(provider.CPULimit) {
		processors := b.number(guest("nproc"))
		b.resize(sandbox.Limits{CPUs: 0.25})
		assert.Equal(e, 1, b.number(guest("nproc")))
		b.assertThrottled()
		b.resize(sandbox.Limits{CPUs: sandbox.DefaultLimits().CPUs})
		assert.Equal(e, processors, b.number(guest("nproc")))
	}
}

func growth(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 64 * mebibyte}})
	b.resize(sandbox.Limits{Memory: 512 * mebibyte})
	assert.Equal(e, "allocated", b.output(guest("alloc", "384")))
	if !e.caps.Has(provider.CPULimit) {
		return
	}
	processors := b.number(guest("nproc"))
	b = e.create(sandbox.Spec{Limits: sandbox.Limits{CPUs: 1}})
	early := shell("echo start; read line; exec guest nproc")
	if early.OpenStdin = true; e.caps.Has(provider.Users) {
		early.User = "app"
	}
	p, out := b.started(early)
	b.resize(sandbox.Limits{CPUs: sandbox.DefaultLimits().CPUs})
	require.NoError(e, p.CloseInput(e.ctx))
	b.wait(p)
	assert.Equal(e, fmt.Sprintf("start\n%d\n", processors), out.String(), "what was running gets the processors too")
}

func resizedSnapshot(e *env) {
	b := e.create(sandbox.Spec{Limits: sandbox.Limits{Memory: 256 * mebibyte}})
	b.resize(sandbox.Limits{Memory: 64 * mebibyte})
	fork := b.fork(1, sandbox.ForkOptions{Memory: true})[0]
	assert.EqualValues(e, 64*mebibyte, fork.Info().Limits.Memory)
	assert.True(e, fork.run(guest("alloc", "160")).OutOfMemory)
	fork.resize(sandbox.Limits{Memory: 256 * mebibyte})
	assert.Equal(e, "allocated", fork.output(guest("alloc", "160")))
}

func memoryPressure(e *env) {
	m := e.openWith(e.T, sandbox.Config{StateDir: e.stateDir, Budget: sandbox.Budget{Memory: 512 * mebibyte, Overcommit: 8}})
	spec := sandbox.Spec{Limits: sandbox.Limits{Memory: 1024 * mebibyte}}
	modest, greedy := e.createIn(m, spec), e.createIn(m, spec)
	release := modest.holding("32")
	cmd := guest("alloc", "768", "hold")
	if cmd.OpenStdin = true; e.caps.Remote {
		assert.Zero(e, greedy.holding("768")().ExitCode, "it takes none of this machine's memory")
	} else {
		err := greedy.refusal(cmd)
		assert.ErrorIs(e, err, sandbox.ErrDead)
		assert.ErrorIs(e, err, sandbox.ErrOutOfMemory)
	}
	assert.Zero(e, release().ExitCode)
}

func hostileNeighbour(e *env) {
	limits := sandbox.Limits{Memory: 128 * mebibyte, Disk: 32 * mebibyte, Processes: 64}
	flood := guest("flood", "2000000000")
	flood.Stdout = io.Discard
	attacks := []sandbox.Cmd{guest("alloc", "4096"), guest("fill", "/big", "4096"), guest("flood", "2000000000"), flood}
	if e.caps.Has(provider.Subprocesses) {
		attacks = append(attacks, shell("f() { while :; do f & done; }; f 2>/dev/null & exec sleep 1000"))
	}
	neighbour, hostile := e.create(sandbox.Spec{Limits: limits}), e.create(sandbox.Spec{Limits: limits})
	release := neighbour.holding("32")

	attacking, stop := context.WithCancel(e.ctx)
	var attackers sync.WaitGroup
	for _, attack := range attacks {
		attackers.Go(func() {
			for attacking.Err() == nil && hostile.Err() == nil {
				_, _ = hostile.Exec(attacking, attack) // what becomes of it is its own affair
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
	attackers.Wait()
	assert.Zero(e, release().ExitCode)
}

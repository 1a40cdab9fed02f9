package proctable

import (
	"bytes"
	"context"
	"errors"
	"io"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/provider"
)

type scriptedChild struct {
	Child
	run func()
}

func (c scriptedChild) PID() int { return 0 }

func (c scriptedChild) Kill(context.Context) error { return nil }

func (c scriptedChild) Wait() provider.Exit {
	c.run()
	return provider.Exit{ExitCode: 3}
}

func tableOf(run func(stdout, stderr io.Writer)) *Table {
	return New(func(_ context.Context, _ provider.Command, stdout, stderr io.Writer) (Child, error) {
		return scriptedChild{run: func() { run(stdout, stderr) }}, nil
	})
}

func start(t *testing.T, table *Table) (provider.ProcessID, provider.Output) {
	t.Helper()
	id, output, err := table.Start(t.Context(), provider.Command{})
	require.NoError(t, err)
	return id, output
}

func drain(t *testing.T, output provider.Output) (first int64, streams map[bool][]byte) {
	t.Helper()
	first, streams = -1, map[bool][]byte{}
	for {
		event, err := output.Next(t.Context())
		require.NoError(t, err)
		if first < 0 {
			first = event.Offset
		}
		require.EqualValues(t, len(streams[false])+len(streams[true]), event.Offset-first)
		if event.Exit != nil {
			return first, streams
		}
		streams[event.Stderr] = append(streams[event.Stderr], event.Data...)
	}
}

func TestAnAttachedReaderLosesNothing(t *testing.T) {
	for seed := range byte(10) {
		want := map[bool][]byte{}
		_, output := start(t, tableOf(func(stdout, stderr io.Writer) {
			source := rand.NewChaCha8([32]byte{seed})
			random := rand.New(source)
			for range 300 {
				data := make([]byte, 1+random.IntN(1<<random.IntN(18)))
				_, _ = source.Read(data)
				toStderr := random.IntN(2) == 0
				_, _ = map[bool]io.Writer{false: stdout, true: stderr}[toStderr].Write(data)
				want[toStderr] = append(want[toStderr], data...)
			}
		}))
		_, got := drain(t, output)
		require.True(t, bytes.Equal(want[false], got[false]) && bytes.Equal(want[true], got[true]), "seed %d", seed)
	}
}

func TestAProcessWaitsForItsReaderUntilThatDetaches(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		written := 0
		table := tableOf(func(stdout, _ io.Writer) {
			for ; written < 4*Retained; written += 1024 {
				_, _ = stdout.Write(make([]byte, 1024))
			}
		})
		id, output := start(t, table)
		synctest.Wait()
		assert.LessOrEqual(t, written, maxLag)

		require.NoError(t, output.Close())
		synctest.Wait()
		output, err := table.Attach(t.Context(), id, 0)
		require.NoError(t, err)
		first, got := drain(t, output)
		assert.InDelta(t, Retained, len(got[false]), MaxChunk)
		assert.EqualValues(t, 4*Retained, int(first)+len(got[false]))
	})
}

func TestKillEndsTheWaitForAReader(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		table := tableOf(func(stdout, _ io.Writer) { _, _ = stdout.Write(make([]byte, 2*maxLag)) })
		id, output := start(t, table)
		synctest.Wait()
		require.NoError(t, table.Kill(t.Context(), id, true))
		synctest.Wait()
		list, err := table.List(t.Context())
		require.NoError(t, err)
		assert.Equal(t, &provider.Exit{ExitCode: 3}, list[0].Exit, "it exited by itself, so it did not time out")
		_, got := drain(t, output)
		assert.Len(t, got[false], 2*maxLag)
	})
}

func TestAlternatingBytesAreBounded(t *testing.T) {
	log := newOutputLog(new(atomic.Bool))
	for i := range 100_000 {
		_, _ = logWriter{log, i%2 == 0}.Write([]byte{0})
	}
	assert.LessOrEqual(t, len(log.chunks), Retained/chunkCost+1)
}

func TestTheTableIsBounded(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		finish := make(chan struct{})
		table := tableOf(func(_, _ io.Writer) { <-finish })
		for range MaxRunning {
			start(t, table)
		}
		_, _, err := table.Start(t.Context(), provider.Command{})
		require.ErrorIs(t, err, provider.ErrLimit)

		close(finish)
		synctest.Wait()
		list, err := table.List(t.Context())
		require.NoError(t, err)
		require.Len(t, list, MaxExited)
		require.NoError(t, table.Forget(t.Context(), list[0].ID))
		_, err = table.Attach(t.Context(), list[0].ID, 0)
		require.ErrorIs(t, err, provider.ErrNoProcess)
	})
}

func TestLargeLabelsCannotOutgrowTheListing(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		finish := make(chan struct{})
		table := tableOf(func(_, _ io.Writer) { <-finish })
		startLarge := func() error {
			_, _, err := table.Start(t.Context(), provider.Command{Label: string(make([]byte, MaxListed/2-1024))})
			return err
		}
		require.NoError(t, errors.Join(startLarge(), startLarge()))
		require.ErrorIs(t, startLarge(), provider.ErrLimit)

		close(finish)
		synctest.Wait()
		_, _, err := table.Start(t.Context(), provider.Command{Label: string(make([]byte, MaxListed))})
		require.ErrorIs(t, err, provider.ErrLimit)
		require.NoError(t, startLarge(), "one that has exited gives way")
		list, err := table.List(t.Context())
		require.NoError(t, err)
		require.Len(t, list, 2)
	})
}

func TestCloseFailsReadersAndWriters(t *testing.T) {
	table := tableOf(func(stdout, _ io.Writer) { _, _ = stdout.Write(make([]byte, 4*Retained)) })
	_, output := start(t, table)
	cause := errors.New("gone")
	table.Fail(cause)
	table.Wait()
	_, err := output.Next(t.Context())
	require.ErrorIs(t, err, cause)
	_, _, err = table.Start(t.Context(), provider.Command{})
	require.ErrorIs(t, err, cause)
}

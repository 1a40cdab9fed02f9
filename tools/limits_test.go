package tools

import (
	"context"
	"fmt"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
)

// An unusedSandbox has only what New asks of a sandbox.
type unusedSandbox struct{ sandbox.Sandbox }

func (unusedSandbox) Info() sandbox.Info { return sandbox.Info{} }

func TestOnlySoManyCallsRunOrWait(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(unusedSandbox{}, Options{})
		for range maxCalls {
			require.NoError(t, s.acquireSlots(t.Context(), 1))
		}
		waiting, giveUp := context.WithCancel(t.Context())
		for range maxWaiting {
			go func() { assert.ErrorIs(t, s.acquireSlots(waiting, 1), context.Canceled) }()
		}
		synctest.Wait()
		assert.ErrorIs(t, s.acquireSlots(t.Context(), 1), sandbox.ErrLimit)
		giveUp()
		synctest.Wait()
		s.calls.Release(1)
		assert.NoError(t, s.acquireSlots(t.Context(), 1))
	})
}

func TestMaxOutputIsKeptInItsRange(t *testing.T) {
	for asked, got := range map[int]int{0: 32 << 10, 1: 1 << 10, 1 << 30: 1 << 20} {
		assert.Equal(t, got, New(unusedSandbox{}, Options{MaxOutput: asked}).opts.MaxOutput)
	}
}

func TestAListingsDepthIsBounded(t *testing.T) {
	assert.EqualError(t, listFiles(t.Context(), sandbox.Files{}, listInput{Depth: maxDepth + 1}, new(reply)),
		"depth must be from 1 to 8")
}

func TestAMessageHasNoPackagePrefix(t *testing.T) {
	err := fmt.Errorf("run: %w: %w", sandbox.ErrDead, sandbox.ErrOutOfMemory)
	assert.Equal(t, "run: the sandbox died: out of memory", messageOf(err))
}

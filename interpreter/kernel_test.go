package interpreter

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox"
)

type silentGuest struct{ sandbox.Sandbox }

func (silentGuest) Attach(ctx context.Context, _ sandbox.ProcessID, _ sandbox.AttachOptions) (*sandbox.Process, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestKillGivesUpOnASilentGuest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		assert.ErrorIs(t, kernel{sb: silentGuest{}}.kill(context.WithoutCancel(t.Context())), context.DeadlineExceeded)
	})
}

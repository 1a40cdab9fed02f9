package interpreter

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox"
)

type silentSandbox struct{ sandbox.Sandbox }

func (silentSandbox) Attach(ctx context.Context, _ sandbox.ProcessID, _ sandbox.AttachOptions) (*sandbox.Process,
	error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func TestKillGivesUpOnASilentGuest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		assert.ErrorIs(t, kernel{sb: silentSandbox{}}.kill(context.WithoutCancel(t.Context())), context.DeadlineExceeded)
	})
}

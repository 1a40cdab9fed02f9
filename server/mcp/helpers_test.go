package mcp_test

import (
	"context"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/server/mcp"
)

type args = map[string]any

func create(t *testing.T, cfg sandbox.Config, spec sandbox.Spec) sandbox.Sandbox {
	cfg.DefaultImage, cfg.MemoryDir = testenv.DirImage(t, "interpreter"), testenv.MemoryDir(t)
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	sb, err := m.Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

type model struct {
	*sdk.ClientSession
	// served is closed when Run returns.
	served chan struct{}
}

func connect(serving context.Context, t *testing.T, server *mcp.Server) model {
	ours, theirs := sdk.NewInMemoryTransports()
	served := make(chan struct{})
	go func() {
		defer close(served)
		_ = server.Run(serving, theirs) // the client sees how it went
	}()
	session, err := sdk.NewClient(&sdk.Implementation{Name: "test"}, nil).Connect(t.Context(), ours, nil)
	require.NoError(t, err)
	t.Cleanup(func() { session.Close(); <-served })
	return model{session, served}
}

// call may be used on any goroutine.
func (m model) call(t *testing.T, tool string, in args, shouldFail bool) (text string, images []sdk.Content) {
	t.Helper()
	result, err := m.CallTool(t.Context(), &sdk.CallToolParams{Name: tool, Arguments: in})
	if !assert.NoError(t, err) {
		return "", nil
	}
	text = result.Content[0].(*sdk.TextContent).Text
	assert.Equal(t, shouldFail, result.IsError, "%s %.200v: %s", tool, in, text)
	return text, result.Content[1:]
}

func (m model) ok(t *testing.T, tool string, in args) string {
	t.Helper()
	text, _ := m.call(t, tool, in, false)
	return text
}

func (m model) fails(t *testing.T, tool string, in args) string {
	t.Helper()
	text, _ := m.call(t, tool, in, true)
	return text
}

func (m model) shell(t *testing.T, command string) string {
	t.Helper()
	return m.ok(t, "run_command", args{"command": command})
}

package eino_test

import (
	"context"
	"errors"
	"fmt"
	"testing"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/adk/middlewares/filesystem"
	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/adapters/eino"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/tools"
)

type step struct{ tool, arguments, reply string }

// A script is a model that takes its steps in order, and checks each reply.
type script struct {
	*testing.T
	steps []step
	taken int
}

func (s *script) Generate(_ context.Context, input []*schema.Message, _ ...model.Option) (*schema.Message, error) {
	if s.taken > 0 {
		require.Regexp(s, s.steps[s.taken-1].reply, input[len(input)-1].Content)
	}
	if s.taken == len(s.steps) {
		return schema.AssistantMessage("done", nil), nil
	}
	next := s.steps[s.taken]
	s.taken++
	call := schema.ToolCall{ID: fmt.Sprint(s.taken), Function: schema.FunctionCall{Name: next.tool, Arguments: next.arguments}}
	return schema.AssistantMessage("", []schema.ToolCall{call}), nil
}

func (*script) Stream(context.Context, []*schema.Message, ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	return nil, errors.ErrUnsupported
}

func TestEinosAgentWorksThroughItsOwnTools(t *testing.T) {
	m, err := sandbox.Open(t.Context(), exampletest.Config(t))
	require.NoError(t, err)
	defer m.Close()
	sb, err := m.Create(t.Context(), sandbox.Spec{Image: exampletest.Image(t), Dir: "/tmp"})
	require.NoError(t, err)
	backend := eino.NewBackend(tools.New(sb, tools.Options{}))
	middleware, err := filesystem.New(t.Context(), &filesystem.MiddlewareConfig{Backend: backend, Shell: backend})
	require.NoError(t, err)
	llm := &script{T: t, steps: []step{
		{"write_file", `{"file_path": "src/a.py", "content": "one\ntwo\nthree\nfour\n"}`, "a.py"},
		{"edit_file", `{"file_path": "src/a.py", "old_string": "o", "new_string": "0"}`, "Error: old_text occurs 3 times"},
		{"edit_file", `{"file_path": "src/a.py", "old_string": "two", "new_string": "Two"}`, "a.py"},
		{"read_file", `{"file_path": "src/a.py", "offset": 2, "limit": 2}`, `^ +2\tTwo\n +3\tthree$`},
		{"read_file", `{"file_path": "missing", "offset": 0, "limit": 0}`, "Error: .*no such file"},
		{"execute", `{"command": "cd src; word=kept; cp a.py b.txt"}`, ""},
		{"execute", `{"command": "echo $PWD $word; exit 3"}`, `(?s)/tmp/src kept.*3`},
		{"ls", `{"path": "src"}`, `src/a.py\nsrc/b.txt`},
		{"glob", `{"pattern": "**/*.py", "path": "/tmp"}`, `^/tmp/src/a.py$`},
		{"grep", `{"pattern": "two", "-i": true, "-A": 1, "type": "py", "output_mode": "content"}`, `^src/a.py:2:Two\nsrc/a.py:3:three$`},
	}}
	agent, err := adk.NewChatModelAgent(t.Context(), &adk.ChatModelAgentConfig{
		Name: "coder", Description: "codes", Model: llm, Handlers: []adk.ChatModelAgentMiddleware{middleware},
		ToolsConfig: adk.ToolsConfig{ToolsNodeConfig: compose.ToolsNodeConfig{
			ToolCallMiddlewares: []compose.ToolMiddleware{eino.ShowMistakes()},
		}},
	})
	require.NoError(t, err)
	events := adk.NewRunner(t.Context(), adk.RunnerConfig{Agent: agent}).Query(t.Context(), "work")
	for event, ok := events.Next(); ok; event, ok = events.Next() {
		require.NoError(t, event.Err)
	}
	require.Equal(t, len(llm.steps), llm.taken)
}

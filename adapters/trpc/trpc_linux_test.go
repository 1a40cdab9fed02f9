package trpc_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"trpc.group/trpc-go/trpc-agent-go/agent/llmagent"
	"trpc.group/trpc-go/trpc-agent-go/artifact"
	"trpc.group/trpc-go/trpc-agent-go/artifact/inmemory"
	"trpc.group/trpc-go/trpc-agent-go/codeexecutor"
	"trpc.group/trpc-go/trpc-agent-go/model"
	"trpc.group/trpc-go/trpc-agent-go/runner"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/adapters/trpc"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
)

func newExecutor(t *testing.T) *trpc.Executor {
	m, err := sandbox.Open(t.Context(), exampletest.Config(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	sb, err := m.Create(t.Context(), sandbox.Spec{Image: "host", Env: map[string]string{"OF_THE_SANDBOX": "1"}})
	require.NoError(t, err)
	return trpc.New(sb)
}

// A script is a model that gives its answers in order.
type script struct{ answers []model.Message }

func (*script) Info() model.Info { return model.Info{Name: "script"} }

func (s *script) GenerateContent(context.Context, *model.Request) (<-chan *model.Response, error) {
	next := model.NewAssistantMessage("done")
	if len(s.answers) > 0 {
		next, s.answers = s.answers[0], s.answers[1:]
	}
	responses := make(chan *model.Response, 1)
	responses <- &model.Response{Object: model.ObjectTypeChatCompletion, Done: true, Choices: []model.Choice{{Message: next}}}
	close(responses)
	return responses, nil
}

func TestTheFrameworksAgentRunsCommandsAndCode(t *testing.T) {
	command := func(text string) model.Message {
		call := model.FunctionDefinitionParam{Name: "workspace_exec", Arguments: fmt.Appendf(nil, `{"command": %q}`, text)}
		return model.Message{Role: model.RoleAssistant, ToolCalls: []model.ToolCall{{ID: text, Type: "function", Function: call}}}
	}
	llm := &script{[]model.Message{
		command("echo $((6*7)) >work/answer"), command("echo is $(cat $WORK_DIR/answer) in $PWD"),
		model.NewAssistantMessage("```python\nprint('python says', 2**10); exit(3)\n```"),
	}}
	agent := llmagent.New("coder", llmagent.WithModel(llm), llmagent.WithCodeExecutor(newExecutor(t)))
	run := runner.NewRunner("test", agent)
	defer run.Close()
	events, err := run.Run(t.Context(), "user", "one", model.NewUserMessage("work"))
	require.NoError(t, err)
	var said strings.Builder
	for event := range events {
		require.Nil(t, event.Error)
		for _, choice := range event.Choices {
			said.WriteString(choice.Message.Content)
		}
	}
	assert.Contains(t, said.String(), "is 42 in /tmp/trpc-workspaces/")
	assert.Contains(t, said.String(), "python says 1024\n[exit status 3]")
	assert.NoDirExists(t, "/tmp/trpc-workspaces", "on the host")
}

func TestFilesPassThroughTheEngine(t *testing.T) {
	ctx := codeexecutor.WithArtifactService(t.Context(), inmemory.NewService())
	ctx = codeexecutor.WithArtifactSession(ctx, artifact.SessionInfo{AppName: "test", UserID: "user", SessionID: "one"})
	engine := newExecutor(t).Engine()
	files := engine.FS()
	ws, err := engine.Manager().CreateWorkspace(ctx, "../one", codeexecutor.WorkspacePolicy{})
	require.NoError(t, err)
	skill := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(skill, "text"), []byte("of a skill"), 0o644))
	require.NoError(t, files.StageDirectory(ctx, ws, skill, "skills/s", codeexecutor.StageOptions{ReadOnly: true}))
	require.NoError(t, files.StageInputs(ctx, ws, []codeexecutor.InputSpec{{From: "skill://s/text", To: "out/text"}}))
	assert.ErrorIs(t, files.StageInputs(ctx, ws, []codeexecutor.InputSpec{{From: "host://" + skill}}), errors.ErrUnsupported)

	_, err = files.CollectOutputs(ctx, ws, codeexecutor.OutputSpec{Globs: []string{"$OUTPUT_DIR/*"}, Save: true, MaxFileBytes: 2})
	require.ErrorIs(t, err, sandbox.ErrLimit)
	_, err = files.CollectOutputs(ctx, ws, codeexecutor.OutputSpec{Globs: []string{"$OUTPUT_DIR/*"}, Save: true})
	require.NoError(t, err)
	require.NoError(t, files.StageInputs(ctx, ws, []codeexecutor.InputSpec{{From: "artifact://out/text"}}))
	collected, err := files.Collect(ctx, ws, []string{"work/**"})
	require.NoError(t, err)
	require.Len(t, collected, 1)
	assert.Equal(t, []string{"work/inputs/text", "of a skill"}, []string{collected[0].Name, collected[0].Content})

	result, err := engine.Runner().RunProgram(ctx, ws, codeexecutor.RunProgramSpec{
		Cmd: "sh", Args: []string{"-c", "echo $OWN$OF_THE_SANDBOX $(cat)"}, Env: map[string]string{"OWN": "own"}, CleanEnv: true, Stdin: "in",
	})
	require.NoError(t, err)
	assert.Equal(t, "own in\n", result.Stdout)
	require.NoError(t, engine.Manager().Cleanup(ctx, ws))
	_, err = files.Collect(ctx, ws, []string{"**"})
	assert.ErrorIs(t, err, os.ErrNotExist)
}

package tasks_test

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/cloudwego/eino/components/model"
	"github.com/cloudwego/eino/schema"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/adapters/eino/tasks"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
)

// oneCommand is a model that runs the request in the shell.
type oneCommand struct{}

func (oneCommand) Generate(_ context.Context, input []*schema.Message, _ ...model.Option) (*schema.Message, error) {
	last := input[len(input)-1]
	if last.Role == schema.Tool {
		return schema.AssistantMessage("done", nil), nil
	}
	call := schema.FunctionCall{Name: "shell", Arguments: fmt.Sprintf(`{"command": %q}`, last.Content)}
	return schema.AssistantMessage("", []schema.ToolCall{{ID: "1", Function: call}}), nil
}

func (oneCommand) Stream(context.Context, []*schema.Message, ...model.Option) (*schema.StreamReader[*schema.Message], error) {
	return nil, errors.ErrUnsupported
}

func TestThreeTasksOnThreeCommits(t *testing.T) {
	checkout := t.TempDir()
	onHost := func(script, input string) {
		cmd := exec.CommandContext(t.Context(), "sh", "-ec", script)
		cmd.Dir, cmd.Stdin, cmd.Stderr = checkout, strings.NewReader(input), t.Output()
		require.NoError(t, cmd.Run())
	}
	onHost(`git init -q; echo deps >.gitignore
		for n in 1 2 3; do echo $n >version; git add .; git -c user.name=Test -c user.email=test@test commit -qm $n; git tag v$n; done`, "")
	cfg := exampletest.Config(t)
	cfg.DefaultImage = exampletest.Image(t)
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	defer m.Close()
	prepared, err := tasks.Prepare(t.Context(), m, checkout, "mkdir deps; echo installed | tee deps/library set-up.log >>version")
	require.NoError(t, err)

	for _, n := range []string{"1", "2", "3"} {
		onHost("git checkout -q v"+n, "")
		var patch strings.Builder
		task := tasks.Task{Model: oneCommand{}, Checkout: checkout, Request: "cat deps/library >>version"}
		require.NoError(t, task.Do(t.Context(), m, prepared, &patch))
		assert.Equal(t, 1, strings.Count(patch.String(), "diff --git"))
		assert.Contains(t, patch.String(), "\n "+n+"\n+installed\n")
		onHost("git apply --check", patch.String())
	}
}

package examples

import (
	"context"
	"fmt"
	"iter"
	"testing"

	"github.com/firebase/genkit/go/ai"
	"github.com/firebase/genkit/go/genkit"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/tmc/langchaingo/agents"
	"github.com/tmc/langchaingo/chains"
	"github.com/tmc/langchaingo/llms/fake"
	"google.golang.org/adk/v2/agent"
	"google.golang.org/adk/v2/agent/llmagent"
	"google.golang.org/adk/v2/model"
	"google.golang.org/adk/v2/runner"
	"google.golang.org/genai"

	"github.com/sandbox/sandbox"
	foradk "github.com/sandbox/sandbox/adapters/examples/adk"
	forgenkit "github.com/sandbox/sandbox/adapters/examples/genkit"
	"github.com/sandbox/sandbox/adapters/examples/langchaingo"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/tools"
)

// Each scripted model runs this, and then answers with the reply.
const command = "echo $((6*7)) | tee /tmp/answer"

func newSet(t *testing.T) *tools.Set {
	m, err := sandbox.Open(t.Context(), exampletest.Config(t))
	require.NoError(t, err)
	sb, err := m.Create(t.Context(), sandbox.Spec{Image: exampletest.Image(t)})
	require.NoError(t, err)
	t.Cleanup(func() {
		answer, err := sb.Files().ReadFile(context.Background(), "/tmp/answer")
		assert.Equal(t, "42\n", string(answer), err)
		assert.NoError(t, m.Close())
	})
	return tools.New(sb, tools.Options{})
}

type adkScript struct{}

func (adkScript) Name() string { return "script" }

func (adkScript) GenerateContent(_ context.Context, req *model.LLMRequest, _ bool) iter.Seq2[*model.LLMResponse, error] {
	content := genai.NewContentFromFunctionCall("shell", map[string]any{"command": command}, genai.RoleModel)
	if reply := req.Contents[len(req.Contents)-1].Parts[0].FunctionResponse; reply != nil {
		content = genai.NewContentFromText(fmt.Sprint(reply.Response["output"]), genai.RoleModel)
	}
	return func(yield func(*model.LLMResponse, error) bool) { yield(&model.LLMResponse{Content: content}, nil) }
}

func TestADK(t *testing.T) {
	all, err := foradk.Tools(newSet(t))
	require.NoError(t, err)
	coder, err := llmagent.New(llmagent.Config{Name: "coder", Model: adkScript{}, Tools: all})
	require.NoError(t, err)
	run, err := runner.NewInMemory("test", coder)
	require.NoError(t, err)
	var answer string
	for event, err := range run.Run(t.Context(), "user", "one", genai.NewContentFromText("work", genai.RoleUser), agent.RunConfig{}) {
		require.NoError(t, err)
		answer = event.Content.Parts[0].Text
	}
	assert.Contains(t, answer, "42\n")
}

func TestGenkit(t *testing.T) {
	all, err := forgenkit.Tools(newSet(t))
	require.NoError(t, err)
	g := genkit.Init(t.Context())
	options := &ai.ModelOptions{Supports: &ai.ModelSupports{Tools: true, Multiturn: true}}
	script := genkit.DefineModel(g, "test/script", options,
		func(_ context.Context, req *ai.ModelRequest, _ ai.ModelStreamCallback) (*ai.ModelResponse, error) {
			part := ai.NewToolRequestPart(&ai.ToolRequest{Name: "shell", Input: map[string]any{"command": command}})
			if reply := req.Messages[len(req.Messages)-1].Content[0].ToolResponse; reply != nil {
				part = ai.NewTextPart(fmt.Sprint(reply.Output))
			}
			return &ai.ModelResponse{Request: req, Message: ai.NewModelMessage(part)}, nil
		})
	answer, err := genkit.GenerateText(t.Context(), g, ai.WithModel(script), ai.WithPrompt("work"), ai.WithTools(all...))
	require.NoError(t, err)
	assert.Contains(t, answer, "42\n")
}

func TestLangChainGo(t *testing.T) {
	script := fake.NewFakeLLM([]string{fmt.Sprintf("Action: shell\nAction Input: {\"command\": %q}", command), "Final Answer: done"})
	coder := agents.NewOneShotAgent(script, langchaingo.Tools(newSet(t)))
	answer, err := chains.Run(t.Context(), agents.NewExecutor(coder), "work")
	require.NoError(t, err)
	assert.Contains(t, answer, "done")
}

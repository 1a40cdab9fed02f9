// Package eino runs the tools of an agent of github.com/cloudwego/eino in a sandbox.
//
// [Tools] gives the agent this project's own tools. [Backend] serves eino's, through its filesystem middleware:
//
//	backend := eino.NewBackend(tools.New(sb, tools.Options{}))
//	middleware, err := filesystem.New(ctx, &filesystem.MiddlewareConfig{Backend: backend, Shell: backend})
package eino

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"

	"github.com/cloudwego/eino/components/tool"
	"github.com/cloudwego/eino/compose"
	"github.com/cloudwego/eino/schema"
	"github.com/eino-contrib/jsonschema"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/tools"
)

// Tools returns the set's tools in eino's form. Their replies are text, without images.
func Tools(set *tools.Set) (all []tool.BaseTool) {
	for _, t := range set.Tools() {
		all = append(all, invokable{t})
	}
	return all
}

type invokable struct{ tools.Tool }

func (t invokable) Info(context.Context) (*schema.ToolInfo, error) {
	var parameters jsonschema.Schema
	err := json.Unmarshal(t.Schema, &parameters)
	return &schema.ToolInfo{
		Name: t.Name, Desc: t.Description, ParamsOneOf: schema.NewParamsOneOfByJSONSchema(&parameters),
	}, err
}

func (t invokable) InvokableRun(ctx context.Context, arguments string, _ ...tool.Option) (string, error) {
	return t.Call(ctx, json.RawMessage(arguments)).Text, ctx.Err()
}

// A mistake is an error that the model has caused, and can act on.
type mistake string

func (m mistake) Error() string { return string(m) }

// ShowMistakes is a middleware for an agent's tools. It shows the model a [Backend]'s error that the model can act on,
// such as a missing file. Without it, eino ends the run at any error.
func ShowMistakes() compose.ToolMiddleware {
	return compose.ToolMiddleware{Invokable: func(next compose.InvokableToolEndpoint) compose.InvokableToolEndpoint {
		return func(ctx context.Context, input *compose.ToolInput) (*compose.ToolOutput, error) {
			output, err := next(ctx, input)
			if m, ok := errors.AsType[mistake](err); ok {
				return &compose.ToolOutput{Result: "Error: " + string(m)}, nil
			}
			return output, err
		}
	}}
}

// asMistake marks an error of sb as a mistake, unless the fault is the host's.
func asMistake(sb sandbox.Sandbox, err error) error {
	_, isAboutAFile := errors.AsType[*fs.PathError](err)
	isTheModels := isAboutAFile || errors.Is(err, sandbox.ErrInvalid) || errors.Is(err, sandbox.ErrRefused)
	if isTheModels && sb.Err() == nil && !errors.Is(err, sandbox.ErrNotRecorded) {
		return mistake(err.Error())
	}
	return err
}

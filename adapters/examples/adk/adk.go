// Package adk is an example: a sandbox's tools, for an agent of google.golang.org/adk.
package adk

import (
	"encoding/json"

	"github.com/google/jsonschema-go/jsonschema"
	"google.golang.org/adk/v2/agent"
	"google.golang.org/adk/v2/tool"
	"google.golang.org/adk/v2/tool/functiontool"

	"github.com/sandbox/sandbox/tools"
)

// Tools returns the set's tools, for llmagent.Config.
func Tools(set *tools.Set) (all []tool.Tool, _ error) {
	for _, t := range set.Tools() {
		config := functiontool.Config{Name: t.Name, Description: t.Description, InputSchema: new(jsonschema.Schema)}
		if err := json.Unmarshal(t.Schema, config.InputSchema); err != nil {
			return nil, err
		}
		converted, err := functiontool.New(config, func(ctx agent.Context, arguments map[string]any) (map[string]any, error) {
			encoded, err := json.Marshal(arguments)
			if err != nil {
				return nil, err
			}
			reply := t.Call(ctx, encoded)
			return map[string]any{"output": reply.Text, "failed": reply.IsError}, nil
		})
		if err != nil {
			return nil, err
		}
		all = append(all, converted)
	}
	return all, nil
}

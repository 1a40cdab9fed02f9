// Package genkit is an example: a sandbox's tools, for github.com/firebase/genkit/go.
package genkit

import (
	"encoding/json"

	"github.com/firebase/genkit/go/ai"

	"github.com/sandbox/sandbox/tools"
)

// Tools returns the set's tools, for ai.WithTools.
func Tools(set *tools.Set) (all []ai.ToolRef, _ error) {
	for _, t := range set.Tools() {
		var schema map[string]any
		if err := json.Unmarshal(t.Schema, &schema); err != nil {
			return nil, err
		}
		all = append(all, ai.NewTool(t.Name, t.Description, func(ctx *ai.ToolContext, arguments any) (string, error) {
			encoded, err := json.Marshal(arguments)
			if err != nil {
				return "", err
			}
			return t.Call(ctx, encoded).Text, nil
		}, ai.WithInputSchema(schema)))
	}
	return all, nil
}

// Package langchaingo is an example: a sandbox's tools, for an agent of github.com/tmc/langchaingo.
package langchaingo

import (
	"context"
	"encoding/json"

	langchain "github.com/tmc/langchaingo/tools"

	"github.com/sandbox/sandbox/tools"
)

// Tools returns the set's tools, for an agent's constructor.
func Tools(set *tools.Set) (all []langchain.Tool) {
	for _, t := range set.Tools() {
		all = append(all, tool{t})
	}
	return all
}

type tool struct{ inner tools.Tool }

func (t tool) Name() string { return t.inner.Name }

// Description includes the schema, since the framework's tools take one string.
func (t tool) Description() string {
	return t.inner.Description + " Its input is JSON, with this schema: " + string(t.inner.Schema)
}

func (t tool) Call(ctx context.Context, input string) (string, error) {
	return t.inner.Call(ctx, json.RawMessage(input)).Text, ctx.Err()
}

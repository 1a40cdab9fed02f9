package mcp_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/server/mcp"
)

// An unusedSandbox is for a client that calls no tool.
type unusedSandbox struct{ sandbox.Sandbox }

func (unusedSandbox) Info() sandbox.Info { return sandbox.Info{Dir: "/"} }

func (unusedSandbox) Keep(context.Context, sandbox.KeepOptions) error { return nil }

func TestReleasedToolsStay(t *testing.T) {
	listed, err := connect(t.Context(), t, mcp.New(unusedSandbox{}, mcp.Options{})).ListTools(t.Context(), nil)
	require.NoError(t, err)
	var tools []string
	for _, tool := range listed.Tools {
		var schema struct {
			Properties map[string]struct{ Type string }
			Required   []string
		}
		text, err := json.Marshal(tool.InputSchema)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal(text, &schema))
		slices.Sort(schema.Required)
		tools = append(tools, fmt.Sprint(tool.Name, " requires ", schema.Required))
		for name, argument := range schema.Properties {
			tools = append(tools, fmt.Sprint(tool.Name, " takes ", name, ": ", argument.Type))
		}
	}
	recorded, err := os.ReadFile("testdata/tools.txt")
	require.NoError(t, err)
	assert.ElementsMatch(t, strings.Split(strings.TrimSpace(string(recorded)), "\n"), tools,
		"Those only in list A have been released: put them back. Those only in list B are new: add each as a line to "+
			"testdata/tools.txt.")
}

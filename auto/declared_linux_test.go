package auto_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// The conformance suite holds each to at least its row. The manual's table is made from the rows.
func TestEachEngineDeclaresNoMoreThanItsRow(t *testing.T) {
	statuses, err := newTraveller(t, sandbox.Config{}).Providers(t.Context())
	require.NoError(t, err)
	for _, status := range statuses {
		if slices.Contains(append(linuxEngines(), "wasm"), status.Provider) {
			require.Nil(t, status.Obstacle)
			assert.Subset(t, testenv.Required[status.Provider], status.Capabilities.Features, status.Provider)
			assert.LessOrEqual(t, status.Capabilities.Persistence, testenv.Keeps[status.Provider], status.Provider)
		}
	}
}

package auto_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

// The conformance suite checks that each engine declares at least its row of testenv.RequiredFeatures, and this test
// that it declares no more. The manual's table of capabilities is made from those rows.
func TestEachEngineDeclaresNoMoreThanItsRow(t *testing.T) {
	statuses, err := openAllEngines(t, sandbox.Config{}).Providers(t.Context())
	require.NoError(t, err)
	for _, status := range statuses {
		if slices.Contains(append(linuxEngines(), "wasm"), status.Provider) {
			require.Nil(t, status.Obstacle)
			assert.Subset(t, testenv.RequiredFeatures[status.Provider], status.Capabilities.Features, status.Provider)
			assert.LessOrEqual(t, status.Capabilities.Persistence, testenv.RequiredPersistence[status.Provider], status.Provider)
		}
	}
}

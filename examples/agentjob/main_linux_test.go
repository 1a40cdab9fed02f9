package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
)

func TestTheWholeJobOnTheTaggedEngine(t *testing.T) {
	cfg, mocks := exampletest.Config(t), exampletest.NewJob(t)
	t.Setenv("MODEL_API_KEY", exampletest.ModelKey)
	j := job{
		image:    "host",
		checkout: mocks.Checkout,
		mirror:   "mirror.test",
		api:      "llm.test",
		model:    "small",
		out:      t.TempDir(),
	}
	if cfg.Providers[0].Name() != "gvisor" { // the others have no host image
		debian, err := os.ReadFile(testenv.Image(t, "debian.tar"))
		require.NoError(t, err)
		j.image = imagetest.Write(t, imagetest.Image{Layers: [][]byte{debian}})
	}
	policy := j.policy()
	policy.Routes, policy.InspectAll = mocks.Routes(), true // the guest does not know the mocks' authority

	var out strings.Builder
	require.NoError(t, j.run(t.Context(), cfg, policy, &out))
	assert.Regexp(t, `(?s)^left out ".env".*verified +intact.*tokens +31 in and 6 out`, out.String())
	mocks.AssertFixedBy(t, filepath.Join(j.out, "changes.patch"))
	bundle, err := os.ReadFile(filepath.Join(j.out, "audit.jsonl"))
	require.NoError(t, err)
	assert.Contains(t, string(bundle), `"unittest"]`)
	assert.NotContains(t, string(bundle), "dummy-")
}

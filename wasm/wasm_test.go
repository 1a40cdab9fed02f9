package wasm_test

import (
	"testing"

	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider/providertest"
	"github.com/sandbox/sandbox/wasm"
)

func TestConformance(t *testing.T) {
	providertest.Run(t, providertest.Config{
		Provider: wasm.New(wasm.Options{}), Features: testenv.RequiredFeatures["wasm"],
		Persistence: testenv.RequiredPersistence["wasm"],
		Observer:    "host", Full: testenv.Full(),
	})
}

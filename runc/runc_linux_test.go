package runc_test

import (
	"testing"

	"github.com/sandbox/sandbox/internal/testenv"
	"github.com/sandbox/sandbox/provider/providertest"
	"github.com/sandbox/sandbox/runc"
)

func TestConformance(t *testing.T) {
	row := testenv.RowOf("runc")
	providertest.Run(t, providertest.Config{
		Provider: runc.New(runc.Options{}), Features: testenv.Required[row], Persistence: testenv.Keeps[row], Observer: "host", Full: testenv.Full(),
	})
}

func TestConformanceRootless(t *testing.T) {
	testenv.RunRootless(t, "TestConformance", testenv.Tool(t, "runc"))
}

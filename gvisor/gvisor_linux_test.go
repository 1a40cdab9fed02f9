package gvisor_test

import (
	"path/filepath"
	"testing"

	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider/providertest"
)

func conform(t *testing.T, binary, row string) {
	row = testenv.RowOf(row)
	providertest.Run(t, providertest.Config{
		Provider: gvisor.New(gvisor.Options{Binary: testenv.Tool(t, binary)}),
		Features: testenv.RequiredFeatures[row], Persistence: testenv.RequiredPersistence[row], Observer: "sentry",
		Full: testenv.Full(),
	})
}

func TestConformance(t *testing.T) { conform(t, "runsc", "gvisor") }

func TestConformanceOfAnOldRelease(t *testing.T) {
	testenv.NeedRoot(t)
	conform(t, "runsc-old", "gvisor old")
}

func TestConformanceRootless(t *testing.T) {
	runsc := testenv.Tool(t, "runsc")
	sidecars, _ := filepath.Glob(filepath.Join(filepath.Dir(runsc), "gvisor-bin"))
	testenv.RunRootless(t, TestConformance, append(sidecars, runsc)...)
}

package gvisor_test

import (
	"cmp"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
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

// olderRunsc is the binary that stands for the releases before gVisor could archive its overlay exactly.
func olderRunsc() string { return cmp.Or(os.Getenv("SANDBOX_TEST_OLDER_RUNSC"), "runsc-older") }

func TestConformanceOfAnOlderRelease(t *testing.T) { conform(t, olderRunsc(), "gvisor older") }

func TestConformanceOfAnOlderReleaseRootless(t *testing.T) {
	testenv.RunRootless(t, func(t *testing.T) { conform(t, "runsc-older", "gvisor older") }, testenv.Tool(t, "runsc-older"))
}

func TestConformanceRootless(t *testing.T) {
	runsc := testenv.Tool(t, "runsc")
	sidecars, _ := filepath.Glob(filepath.Join(filepath.Dir(runsc), "gvisor-bin"))
	testenv.RunRootless(t, TestConformance, append(sidecars, runsc)...)
}

func TestDebiansBuildOf2022IsRefused(t *testing.T) {
	dirs := provider.Dirs{Work: testenv.TempDir(t), Cache: testenv.CacheDir(t)}
	_, err := gvisor.New(gvisor.Options{Binary: testenv.Tool(t, "runsc-2022")}).Probe(t.Context(), dirs)
	assert.ErrorContains(t, err, "the oldest that works is release-20251215.0; run `sandbox install gvisor`")
}

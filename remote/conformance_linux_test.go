package remote_test

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/sandbox/sandbox/internal/testutil/sshtest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/provider/providertest"
	"github.com/sandbox/sandbox/remote"
)

// notAfar are the features that an engine has only for its own machine.
var notAfar = []provider.Feature{
	provider.Binds, provider.BindEvents, provider.BindSockets, provider.CopyOnWrite, provider.Outlive,
}

func TestConformanceOfRunc(t *testing.T)   { conform(t, "runc", "host") }
func TestConformanceOfGvisor(t *testing.T) { conform(t, "gvisor", "sentry") }

// conform runs the suite over a slow line, which cuts most connections.
func conform(t *testing.T, engine, observer string) {
	const machineVariable = "SANDBOX_TEST_COMMAND" // for the owners that the suite starts
	if os.Getenv(machineVariable) == "" {
		m := startMachine(t, sshtest.Options{RoundTrip: roundTrip, CutWithin: 3 * time.Second})
		t.Setenv(machineVariable, strings.Join(m.Command, "\n"))
		defer func() { t.Logf("%d connections were cut", m.Cuts.Load()) }()
	}
	providers := remote.Providers(remote.Options{Command: strings.Split(os.Getenv(machineVariable), "\n")})
	isNotAfar := func(f provider.Feature) bool { return slices.Contains(notAfar, f) }
	providertest.Run(t, providertest.Config{
		Provider: named(providers, engine), Persistence: provider.Memory, Observer: observer, Full: testenv.Full(),
		Features: slices.DeleteFunc(slices.Clone(testenv.RequiredFeatures[engine]), isNotAfar),
	})
}

// Package providertest is the conformance suite: what it means for an engine to
// be a [provider.Provider].
//
//	func TestConformance(t *testing.T) {
//		providertest.Run(t, providertest.Config{Provider: myengine.New()})
//	}
//
// The suite never looks at an engine's name. Each case names the features that it
// needs; where the engine does not declare one, the suite checks instead that a
// request for that feature is refused.
//
// The suite needs the Go toolchain, and a static busybox on PATH for engines that
// run Linux. A case is skipped if the machine lacks what the case needs, unless
// SANDBOX_TEST_STRICT is set.
package providertest

import (
	"log/slog"
	"os"
	"reflect"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

// Config says what to test.
type Config struct {
	// Provider is the provider under test.
	Provider provider.Provider
	// Features must all be declared. Otherwise the suite is skipped or, with SANDBOX_TEST_STRICT, fails.
	Features []provider.Feature
	// Persistence is the least that must be declared.
	Persistence provider.Persistence
	// Observer, if set, is who must report what commands start: "sentry", "host" or "agent".
	Observer string
	// Kill ends a sandbox without telling its manager. It is needed where sandboxes are [provider.Capabilities.Remote].
	Kill func(t *testing.T, id string)
	// Full runs the cases at their full sizes and counts, which takes gigabytes.
	Full bool
}

// testCase is one case of the suite. It runs only if the engine declares all of needs, and at least persistence.
type testCase struct {
	name        string
	run         func(*env)
	needs       []provider.Feature
	persistence provider.Persistence
}

// newCase returns a case that needs the given features, and no persistence.
func newCase(name string, run func(*env), needs ...provider.Feature) testCase {
	return testCase{name: name, run: run, needs: needs}
}

// withPersistence marks cases as needing at least the given level of persistence.
func withPersistence(level provider.Persistence, cases ...testCase) []testCase {
	for i := range cases {
		cases[i].persistence = level
	}
	return cases
}

// Run runs the suite, as subtests of t. To have an owner that can be killed, Run starts
// the test's own binary again, with t's test alone.
func Run(t *testing.T, cfg Config) {
	if encoded := os.Getenv(ownerVariable); encoded != "" {
		runAsOwner(t, cfg, encoded)
		return
	}
	s := &suite{Config: cfg, testName: t.Name(), stateDir: testenv.TempDir(t), memoryDir: testenv.MemoryDir(t)}
	s.manager = s.open(t, s.stateDir)
	statuses, err := s.manager.Providers(t.Context())
	require.NoError(t, err)
	if obstacle := statuses[0].Obstacle; obstacle != nil {
		testenv.Skip(t, "%s cannot run here: %v", cfg.Provider.Name(), obstacle)
	}
	s.caps = statuses[0].Capabilities
	for _, feature := range cfg.Features {
		if !s.caps.Has(feature) {
			testenv.Skip(t, "%s does not declare %s: %s", cfg.Provider.Name(), feature, s.caps.Missing[feature].Reason)
		}
	}
	if s.caps.Persistence < cfg.Persistence {
		testenv.Skip(t, "%s does not declare %s persistence: %v", cfg.Provider.Name(), cfg.Persistence,
			&s.caps.NoMorePersistence)
	}
	s.buildImage(t)

	groups := []struct {
		name  string
		cases []testCase
	}{
		{"Exec", execCases}, {"Shell", shellCases}, {"Process", processCases}, {"Files", fileCases}, {"Copy", copyCases},
		{"Binds", bindCases}, {"Ports", portCases}, {"Egress", egressCases}, {"Limits", limitCases},
		{"Images", slices.Concat(s.cacheCases(), imageCases)},
		{"Boundary", boundaryCases}, {"Machine", machineCases}, {"Lifecycle", lifecycleCases},
		{"Snapshots", snapshotCases}, {"Persistence", persistenceCases}, {"Memory", memoryCases},
		{"Resources", resourceCases}, {"Timeouts", timeoutCases}, {"Recovery", recoveryCases}, {"Pools", poolCases},
		{"Durability", slices.Concat(durabilityCases, s.hostDiskCases())},
		{"Workspace", workspaceCases}, {"Turns", turnCases}, {"Audit", auditCases}, {"Builds", buildCases},
		{"LongShell", longShellCases}, {"Search", searchCases}, {"Brokers", brokerCases}, {"Links", linkCases},
		{"Adoption", adoptionCases}, {"SecondTerminal", secondTerminalCases},
		{"Undeclared", s.undeclaredCases()},
	}
	for _, group := range groups {
		t.Run(group.name, func(t *testing.T) {
			for _, c := range group.cases {
				if s.applies(c) {
					t.Run(c.name, func(t *testing.T) { c.run(s.newEnv(t)) })
				}
			}
		})
	}
	assert.Empty(t, testenv.Leftovers(t, s.stateDir), "every sandbox was closed")
}

// suite is what all the cases of one Run share.
type suite struct {
	Config
	// testName is the name of the test that called Run.
	testName  string
	stateDir  string
	memoryDir string
	manager   *sandbox.Manager
	recorder  egressRecorder
	caps      provider.Capabilities
	// image has the guest program, and for Linux a shell.
	image string
	// baseLayer holds the files of image as an uncompressed layer, where the engine runs Linux.
	baseLayer []byte
}

// applies reports whether the engine declares all that c needs.
func (s *suite) applies(c testCase) bool {
	isMissing := func(f provider.Feature) bool { return !s.caps.Has(f) }
	return c.persistence <= s.caps.Persistence && !slices.ContainsFunc(c.needs, isMissing)
}

// open opens a manager on stateDir, and closes it when t ends.
func (s *suite) open(t *testing.T, stateDir string) *sandbox.Manager {
	return s.openWith(t, sandbox.Config{StateDir: stateDir})
}

// openWith is like open, and completes cfg with the suite's provider, directories and timeouts.
func (s *suite) openWith(t *testing.T, cfg sandbox.Config) *sandbox.Manager {
	cfg.Providers = []provider.Provider{s.Provider}
	cfg.CacheDir = testenv.CacheDir(t)
	cfg.MemoryDir = s.memoryDir
	cfg.Egress = s.recorder.options()
	cfg.Logger = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	cfg.KillGrace = maxWait / 2 // so that a slow guest is not taken for one that ignores a kill
	if reflect.ValueOf(cfg.Budget).IsZero() {
		cfg.Budget.Overcommit = 1000 // so that a small machine runs the same cases
	}
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

// scaled picks a size or count for the quick suite or the full one.
func (s *suite) scaled(quick, full int) int {
	if s.Full {
		return full
	}
	return quick
}

// Package providertest is the conformance suite: what it means for an engine to
// be a [provider.Provider].
//
//	func TestConformance(t *testing.T) {
//		providertest.Run(t, providertest.Config{Provider: myengine.New()})
//	}
//
// It never looks at an engine's name. Each case names the features that it
// needs; where the engine does not declare one, the suite checks instead that a
// request for it is refused.
//
// It needs the Go toolchain, and a static busybox on PATH for engines that run
// Linux. What the machine lacks is skipped, unless SANDBOX_TEST_STRICT is set.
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
	Provider provider.Provider
	// Features must all be declared. Otherwise the suite is skipped or, with SANDBOX_TEST_STRICT, fails.
	Features []provider.Feature
	// Persistence is the least that must be declared.
	Persistence provider.Persistence
	// Observer, if set, is who must report what commands start: "sentry", "host" or "agent".
	Observer string
	// Kill ends a sandbox behind its manager's back. It is needed where sandboxes are [provider.Capabilities.Remote].
	Kill func(t *testing.T, id string)
	// Full runs the cases at their full sizes and counts, which takes gigabytes.
	Full bool
}

type testCase struct {
	name  string
	run   func(*env)
	needs []provider.Feature
	keeps provider.Persistence
}

func needing(name string, run func(*env), needs ...provider.Feature) testCase {
	return testCase{name: name, run: run, needs: needs}
}

// Run runs the suite, as subtests of t. To have an owner that can be killed, it runs
// the test's own binary again, with t's test alone.
func Run(t *testing.T, cfg Config) {
	if orders := os.Getenv(ownerVariable); orders != "" {
		beOwner(t, cfg, orders)
		return
	}
	s := &suite{Config: cfg, test: t.Name(), stateDir: testenv.TempDir(t), memoryDir: testenv.MemoryDir(t)}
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
		testenv.Skip(t, "%s does not declare %s persistence: %v", cfg.Provider.Name(), cfg.Persistence, &s.caps.NoMorePersistence)
	}
	s.buildImage(t)

	groups := []struct {
		name  string
		cases []testCase
	}{
		{"Exec", execCases}, {"Shell", shellCases}, {"Process", processCases}, {"Files", fileCases}, {"Copy", copyCases},
		{"Binds", bindCases}, {"Ports", portCases}, {"Egress", egressCases}, {"Limits", limitCases}, {"Images", imageCases},
		{"Boundary", boundaryCases}, {"Lifecycle", lifecycleCases},
		{"Snapshots", snapshotCases}, {"Persistence", persistenceCases}, {"Memory", memoryCases},
		{"Resources", resourceCases}, {"Timeouts", timeoutCases}, {"Recovery", recoveryCases}, {"Pools", poolCases},
		{"Durability", slices.Concat(durabilityCases, s.hostDiskCases())},
		{"Workspace", workspaceCases}, {"Audit", auditCases}, {"Undeclared", s.undeclaredCases()},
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

type suite struct {
	Config
	test      string
	stateDir  string
	memoryDir string
	manager   *sandbox.Manager
	outside   outside
	caps      provider.Capabilities
	// image has the guest program, and for Linux a shell.
	image string
	// baseLayer is the same as a layer, where the engine runs Linux.
	baseLayer []byte
}

func (s *suite) applies(c testCase) bool {
	isMissing := func(f provider.Feature) bool { return !s.caps.Has(f) }
	return c.keeps <= s.caps.Persistence && !slices.ContainsFunc(c.needs, isMissing)
}

func (s *suite) open(t *testing.T, stateDir string) *sandbox.Manager {
	return s.openWith(t, sandbox.Config{StateDir: stateDir})
}

func (s *suite) openWith(t *testing.T, cfg sandbox.Config) *sandbox.Manager {
	cfg.Providers, cfg.CacheDir, cfg.MemoryDir, cfg.Egress = []provider.Provider{s.Provider}, testenv.CacheDir(t), s.memoryDir, s.outside.options()
	cfg.Logger = slog.New(slog.NewTextHandler(t.Output(), &slog.HandlerOptions{Level: slog.LevelWarn}))
	cfg.KillGrace = patience / 2 // a slow machine's guest is not a disobedient one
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

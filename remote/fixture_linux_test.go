package remote_test

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/gvisor"
	"github.com/sandbox/sandbox/internal/far"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/sshtest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/remote"
	"github.com/sandbox/sandbox/runc"
)

// roundTrip is the delay of the line in the conformance suite.
const roundTrip = 40 * time.Millisecond

// TestMain lets this binary be the far side's `sandbox`, which spares linking the real one. That has its own tests.
func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) != "sandbox" {
		os.Exit(m.Run())
	}
	if err := serveFarSide(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(125)
	}
}

func serveFarSide() error {
	if os.Getenv(far.HolderVariable) == "" {
		return far.Relay(context.Background(), os.Stdin, os.Stdout)
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	return far.Hold(ctx, far.Options{
		MemoryDir: os.Getenv("SANDBOX_MEMORY_DIR"), MaxCache: cache.DefaultLimit,
		Providers: []provider.Provider{
			firecracker.New(firecracker.Options{}), gvisor.New(gvisor.Options{}), runc.New(runc.Options{}),
		},
	})
}

// startMachine returns a machine that has `sandbox`, and checks in the end that no sandbox has left anything there.
func startMachine(t *testing.T, opts sshtest.Options) *sshtest.Machine {
	testenv.NeedRoot(t)
	opts.Bin = testenv.TempDir(t)
	self, err := os.Executable()
	require.NoError(t, err)
	require.NoError(t, os.Symlink(self, filepath.Join(opts.Bin, "sandbox")))
	require.NoError(t, gobuild.Build(t.Context(), "../cmd/sandbox-agent", filepath.Join(opts.Bin, "sandbox-agent"), false))
	m := sshtest.Start(t, opts)
	t.Cleanup(func() {
		assert.EventuallyWithT(t, func(c *assert.CollectT) {
			assert.Empty(c, testenv.Leftovers(t, filepath.Join(m.StateDir, "remote")))
		}, 30*time.Second, 20*time.Millisecond)
	})
	return m
}

func named(providers []provider.Provider, name string) provider.Provider {
	return providers[slices.IndexFunc(providers, func(p provider.Provider) bool { return p.Name() == name })]
}

// open returns a manager of one machine's runc.
func open(t *testing.T, opts remote.Options, cfg sandbox.Config) *sandbox.Manager {
	cfg.Providers = []provider.Provider{named(remote.Providers(opts), "runc")}
	cfg.StateDir = cmp.Or(cfg.StateDir, testenv.TempDir(t))
	cfg.MemoryDir = testenv.MemoryDir(t)
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

func create(t *testing.T, m *sandbox.Manager, spec sandbox.Spec) sandbox.Sandbox {
	spec.Isolation = sandbox.Container
	spec.Image = cmp.Or(spec.Image, "host")
	sb, err := m.Create(t.Context(), spec)
	require.NoError(t, err)
	return sb
}

func shell(script string) sandbox.Cmd { return sandbox.Cmd{Args: []string{"sh", "-c", script}} }

func output(t *testing.T, sb sandbox.Sandbox, script string) string {
	t.Helper()
	result, err := sb.Exec(t.Context(), shell(script))
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, "%s", result.Stderr)
	return strings.TrimSpace(string(result.Stdout))
}

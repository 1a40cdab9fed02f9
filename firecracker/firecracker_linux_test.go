package firecracker_test

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/firecracker"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/provider/providertest"
)

type fixture struct {
	*testing.T
	*sandbox.Manager
	stateDir string
}

func open(t *testing.T, opts firecracker.Options) fixture {
	return openIn(t, testenv.TempDir(t), opts)
}

func openIn(t *testing.T, stateDir string, opts firecracker.Options) fixture {
	return openWith(t, stateDir, firecracker.New(opts))
}

// openWith skips the test where Firecracker cannot boot, unless that was promised.
func openWith(t *testing.T, stateDir string, engine provider.Provider) fixture {
	f := fixture{T: t, stateDir: stateDir}
	var err error
	f.Manager, err = sandbox.Open(t.Context(), sandbox.Config{
		Providers: []provider.Provider{engine}, StateDir: f.stateDir, CacheDir: testenv.CacheDir(t),
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, f.Close()) })
	statuses, err := f.Providers(t.Context())
	require.NoError(t, err)
	if obstacle := statuses[0].Obstacle; obstacle != nil {
		require.Empty(t, os.Getenv("SANDBOX_TEST_FIRECRACKER"), "Firecracker cannot run: %v", obstacle)
		t.Skipf("NOT TESTED ON FIRECRACKER; run `make test-firecracker`: %v", obstacle)
	}
	return f
}

func (f fixture) create(limits sandbox.Limits) sandbox.Sandbox {
	return f.createFrom(sandbox.Spec{Limits: limits})
}

// createFrom gives spec an image that has only a shell.
func (f fixture) createFrom(spec sandbox.Spec) sandbox.Sandbox {
	busybox, err := os.ReadFile(testenv.Tool(f, "busybox"))
	require.NoError(f, err)
	spec.Image = imagetest.Write(f,
		imagetest.Image{Layers: [][]byte{imagetest.Tar(f, imagetest.File("bin/sh", 0o755, string(busybox)))}})
	sb, err := f.Create(f.Context(), spec)
	require.NoError(f, err)
	return sb
}

func (f fixture) shell(sb sandbox.Sandbox, script string) (string, error) {
	result, err := sb.Exec(f.Context(), sandbox.Cmd{Args: []string{"sh", "-c", script}})
	return string(result.Stdout), err
}

// monitor finds the Firecracker process of this test's one sandbox.
func (f fixture) monitor() int {
	for _, pid := range testenv.Descendants(os.Getpid()) {
		if strings.HasPrefix(testenv.ReadProc(pid, "comm"), "firecracker") {
			return pid
		}
	}
	f.Fatal("no monitor is running")
	return 0
}

var small = sandbox.Limits{Memory: 64 << 20, CPUs: 1}

func TestConformance(t *testing.T) {
	open(t, firecracker.Options{})
	providertest.Run(t, providertest.Config{
		Provider: firecracker.New(firecracker.Options{}),
		Features: testenv.RequiredFeatures["firecracker"], Persistence: testenv.RequiredPersistence["firecracker"],
		Observer: "agent",
		Full:     testenv.Full(),
	})
}

func TestTheMonitorIsJailed(t *testing.T) {
	t.Setenv("ONLY_ON_THE_HOST", "dummy-secret")
	f := open(t, firecracker.Options{DiskBytesPerSecond: 500 << 20, DiskOpsPerSecond: 12345})
	sb := f.create(sandbox.Limits{Memory: 64 << 20, CPUs: 1.5})
	pid := f.monitor()
	if os.Getenv("SANDBOX_FIRECRACKER_WITHOUT_SECCOMP") == "" {
		assert.Empty(t, sb.Info().Caveats)
	} else {
		assert.Subset(t, []string{"This build of Firecracker has no seccomp filters."}, sb.Info().Caveats)
	}

	status := testenv.ReadProc(pid, "status")
	assert.Regexp(t, `Uid:\s+\d{9}`, status)
	assert.Regexp(t, `CapEff:\s+0+\n`, status)
	assert.Regexp(t, `Seccomp:\s+2`, status)
	assert.Contains(t, testenv.ReadProc(pid, "cgroup"), "sandbox-"+sb.Info().ID)
	assert.Regexp(t, fmt.Sprintf(`Max file size\s+%d `, 10<<30+64<<20), testenv.ReadProc(pid, "limits"))
	assert.Empty(t, testenv.ReadProc(pid, "environ"))
	assert.NoFileExists(t, fmt.Sprintf("/proc/%d/root/etc/passwd", pid))
	assert.Equal(t, 3, strings.Count(testenv.ReadProc(pid, "net/dev"), "\n"), "its network has only a loopback interface")

	config := firecracker.ReadConfig(t, fmt.Sprintf("/proc/%d/root", pid))
	assert.Contains(t, config, `"network-interfaces":[]`)
	assert.Contains(t, config, `"mmds-config":null`)
	assert.Contains(t, config, fmt.Sprint(`"vcpu_count":`, min(2, runtime.NumCPU())))
	drives := strings.Count(config, `"drive_id"`)
	assert.GreaterOrEqual(t, drives, 2)
	assert.Equal(t, drives, strings.Count(config, `"bandwidth":{"size":524288000,`))
	assert.Equal(t, drives, strings.Count(config, `"ops":{"size":12345,`))
}

func TestAResumedMachineTakesItsProvidersThrottle(t *testing.T) {
	first := open(t, firecracker.Options{DiskBytesPerSecond: 500 << 20})
	sb := first.create(small)
	id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{Memory: true})
	require.NoError(t, err)
	require.NoError(t, first.Close())

	f := openIn(t, first.stateDir, firecracker.Options{DiskOpsPerSecond: 12345})
	sb, err = f.Create(t.Context(), sandbox.Spec{From: id, Image: sb.Info().Image})
	require.NoError(t, err)
	config := firecracker.ReadConfig(t, fmt.Sprintf("/proc/%d/root", f.monitor()))
	assert.Equal(t, 10, strings.Count(config, `"bandwidth":null,"ops":{"size":12345,`), config)
	output, err := f.shell(sb, "echo alive")
	require.NoError(t, err)
	assert.Equal(t, "alive\n", output)
}

func TestWithoutTheJailer(t *testing.T) {
	f := open(t, firecracker.Options{WithoutJailer: true})
	sb := f.create(small)
	assert.Contains(t, strings.Join(sb.Info().Caveats, " "), "without its jailer")
	assert.Regexp(t, `Seccomp:\s+2`, testenv.ReadProc(f.monitor(), "status"))
	output, err := f.shell(sb, "stat -c %u /bin/sh")
	require.NoError(t, err)
	assert.Equal(t, "0\n", output)

	id, err := sb.Snapshot(t.Context(), sandbox.SnapshotOptions{Memory: true})
	require.NoError(t, err)
	require.NoError(t, sb.Close())
	sb, err = f.Create(t.Context(), sandbox.Spec{From: id, Image: sb.Info().Image})
	require.NoError(t, err)
	assert.Equal(t, "resumed\n", f.output(sb, "echo resumed"))
}

func TestAKilledMonitorFailsCalls(t *testing.T) {
	f := open(t, firecracker.Options{KernelArgs: "loglevel=7"})
	sb := f.create(small)
	p, err := sb.Start(t.Context(), sandbox.Cmd{Args: []string{"sh", "-c", "sleep 1000"}})
	require.NoError(t, err)
	monitor, err := os.FindProcess(f.monitor())
	require.NoError(t, err)
	require.NoError(t, monitor.Kill())

	_, err = p.Wait(t.Context())
	assert.ErrorIs(t, err, sandbox.ErrDead)
	assert.Regexp(t, `the console ends: .*EXT4-fs`, err)
	assert.Less(t, len(err.Error()), 4096)
}

func TestAGuestPanicFailsCalls(t *testing.T) {
	f := open(t, firecracker.Options{KernelArgs: "sysctl.vm.panic_on_oom=2"})
	_, err := f.shell(f.create(small), "dd if=/dev/zero of=/dev/null bs=100M count=1")
	assert.ErrorIs(t, err, sandbox.ErrDead)
	assert.ErrorContains(t, err, "Kernel panic - not syncing: Out of memory")
}

func TestCyclesLeaveNothing(t *testing.T) {
	f := open(t, firecracker.Options{})
	for range 20 {
		sb := f.create(small)
		require.NotEmpty(t, testenv.HostLeftovers(sb.Info().ID))
		require.NoError(t, sb.Close())
		require.Empty(t, testenv.HostLeftovers(sb.Info().ID))
		require.Empty(t, testenv.Descendants(os.Getpid()))
		require.Empty(t, testenv.Leftovers(t, f.stateDir))
	}
	jails, _ := filepath.Glob("/dev/shm/firecracker*")
	assert.Empty(t, jails)
}

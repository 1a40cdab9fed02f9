//go:build sandbox_kubernetes

package kubernetes_test

import (
	"bytes"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/kubernetes"
)

// A cutter cuts the wire several times as output comes.
type cutter struct {
	bytes.Buffer
	wire *wire
	cuts int
}

func (c *cutter) Write(p []byte) (int, error) {
	if c.Len() > c.cuts<<20 {
		c.cuts++
		c.wire.cut(false)
	}
	return c.Buffer.Write(p)
}

func TestADroppedStreamLosesNothing(t *testing.T) {
	underBothRuntimes(t, func(t *testing.T, opts kubernetes.Options) {
		w := tap(t, opts.Kubeconfig)
		sb := create(t, open(t, opts), sandbox.Spec{})
		sent := make([]byte, 6<<20)
		_, _ = rand.NewChaCha8([32]byte{}).Read(sent)
		echo := &cutter{wire: w}
		result, err := sb.Exec(t.Context(),
			sandbox.Cmd{Args: shell("cat").Args, Stdin: bytes.NewReader(sent), Stdout: struct{ *cutter }{echo}})
		require.NoError(t, err)
		assert.Zero(t, result.ExitCode)
		assert.True(t, bytes.Equal(sent, echo.Bytes()))
		assert.GreaterOrEqual(t, echo.cuts, 5)

		waiting := shell("read word; echo $word")
		waiting.OpenStdin = true
		p, err := sb.Start(t.Context(), waiting)
		require.NoError(t, err)
		w.cut(true)
		time.AfterFunc(5*time.Second, func() { w.cut(false) })
		require.NoError(t, p.Input(t.Context(), []byte("later\n")))
		result, err = p.Wait(t.Context())
		require.NoError(t, err)
		assert.Equal(t, "later\n", string(result.Stdout))
	})
}

func TestThePodOfAVanishedOwnerIsRemoved(t *testing.T) {
	opts := clustertest.Options(t)
	opts.Patience = 30 * time.Second
	survivor := create(t, open(t, opts), sandbox.Spec{})
	vanishing := opts
	vanishing.Kubeconfig = clustertest.Credentials(t, "sandbox-owner")
	w := tap(t, vanishing.Kubeconfig)
	sb := create(t, open(t, vanishing), sandbox.Spec{})
	_, err := sb.Start(t.Context(), shell("sleep 1000"))
	require.NoError(t, err)

	w.cut(true)
	assert.ErrorContains(t, awaitEnd(t, sb), "could not be reached for 30s")
	kubectl(t, "", "wait", "--for=jsonpath={.status.phase}=Failed", "--timeout=5m", "pod/"+podOf(sb))
	require.Eventually(t, func() bool {
		_, err := open(t, opts).Providers(t.Context()) // any other owner sweeps
		return err == nil && !strings.Contains(kubectl(t, "", "get", "pods"), podOf(sb))
	}, maxWait, 5*time.Second)
	assert.Equal(t, "alive", output(t, survivor, "echo alive"))
}

func TestAnEvictionSaysSo(t *testing.T) {
	opts := clustertest.Options(t)
	opts.Storage = 32 << 20
	m := open(t, opts)
	drained, greedy := create(t, m, sandbox.Spec{Name: "drained", Persistence: sandbox.Filesystem}), create(t, m,
		sandbox.Spec{})
	output(t, greedy, "head -c 64000000 /dev/zero >/large")

	kubectl(t, fmt.Sprintf(`{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": %q}}`, podOf(drained)),
		"create", "--raw", "/api/v1/namespaces/sandboxes/pods/"+podOf(drained)+"/eviction", "-f", "-")
	assert.ErrorIs(t, awaitEnd(t, drained), kubernetes.ErrEvicted)
	assert.ErrorIs(t, drained.Close(), sandbox.ErrNotSaved)

	assert.ErrorIs(t, awaitEnd(t, greedy), kubernetes.ErrEvicted)
	assert.ErrorContains(t, greedy.Err(), "ephemeral")
	require.NoError(t, greedy.Close())
	awaitNoPods(t)
}

func TestAPodThatCannotStartSaysWhy(t *testing.T) {
	good := clustertest.Options(t)
	for name, c := range map[string]struct {
		change func(*kubernetes.Options)
		is     error
		says   string
	}{
		"unschedulable": {func(o *kubernetes.Options) {
			o.NodeSelector, o.ScheduleTimeout = map[string]string{"pool": "none"}, time.Second
		}, kubernetes.ErrUnschedulable, "didn't match Pod's node affinity/selector"},
		"pull": {
			func(o *kubernetes.Options) { o.AgentImage = clustertest.Registry(t) + "/absent:1" },
			kubernetes.ErrPullFailed, "absent:1",
		},
		"agent": {
			func(o *kubernetes.Options) { o.AgentImage = clustertest.Push(t, busybox(t), "other") },
			nil, "/sandbox-agent",
		},
		"runtime": {
			func(o *kubernetes.Options) { o.RuntimeClass = "absent" },
			sandbox.ErrNoProvider, `RuntimeClass "absent" not found`,
		},
		"permission": {func(o *kubernetes.Options) {
			o.Kubeconfig = clustertest.Credentials(t, "default")
		}, sandbox.ErrNoProvider,
			"lack the permission to create pods, get pods, list pods, watch pods, delete pods, " +
				"create pods/exec, get pods/exec, list networkpolicies"},
		"repository": {func(o *kubernetes.Options) { o.Repository = "" }, nil, "set Options.Repository"},
	} {
		t.Run(name, func(t *testing.T) {
			opts := good
			c.change(&opts)
			_, err := try(t, open(t, opts), sandbox.Spec{})
			require.ErrorContains(t, err, c.says)
			if c.is != nil {
				assert.ErrorIs(t, err, c.is)
			}
			awaitNoPods(t)
		})
	}
}

func TestAPermissionThatIsTakenAwaySaysSo(t *testing.T) {
	m := open(t, clustertest.Options(t))
	_, err := m.Providers(t.Context())
	require.NoError(t, err)
	kubectl(t, "", "patch", "role", "sandbox-owner", "--type=json", "--patch", `[{"op": "remove", "path": "/rules/1"}]`)
	_, err = try(t, m, sandbox.Spec{})
	assert.ErrorIs(t, err, fs.ErrPermission)
	assert.ErrorContains(t, err, "pods/exec")
	awaitNoPods(t)
}

func TestGPUsAreRequested(t *testing.T) {
	opts := clustertest.Options(t)
	opts.GPUResource, opts.ScheduleTimeout = "example.com/gpu", 20*time.Second
	kubectl(t, "", "patch", "node", "node", "--subresource=status", "--patch",
		`{"status": {"capacity": {"example.com/gpu": "2"}, "allocatable": {"example.com/gpu": "2"}}}`)
	m := open(t, opts)
	sb := create(t, m, sandbox.Spec{GPUs: 2})
	assert.Equal(t, "2",
		kubectl(t, "", "get", "pod", podOf(sb), "-o", `jsonpath={.spec.containers[1].resources.requests.example\.com/gpu}`))
	_, err := try(t, m, sandbox.Spec{GPUs: 1})
	assert.ErrorIs(t, err, kubernetes.ErrUnschedulable)
	assert.ErrorContains(t, err, "Insufficient example.com/gpu")
}

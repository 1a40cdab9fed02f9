//go:build sandbox_kubernetes

// Package clustertest prepares the cluster that scripts/in-cluster has started, as an operator would.
package clustertest

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/clientcmd"
	clientcmdapi "k8s.io/client-go/tools/clientcmd/api"

	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider"
)

// Namespace is the Kubernetes namespace that the files in deploy use.
const Namespace = "sandboxes"

// Registry returns the address of the test cluster's image registry. If there is none, Registry fails the test,
// which is then not in a cluster of its own and must not touch any other.
func Registry(t testing.TB) string {
	registry := os.Getenv("SANDBOX_TEST_REGISTRY")
	require.NotEmpty(t, registry, "run this by `make test-kubernetes`")
	return registry
}

// Kubectl runs kubectl as the cluster's administrator, in Namespace unless args name another, and returns the
// output. The command must succeed.
func Kubectl(t testing.TB, input string, args ...string) string {
	t.Helper()
	output, err := TryKubectl(t, input, args...)
	require.NoError(t, err, "kubectl %s: %s", args, output)
	return output
}

// TryKubectl is like Kubectl, for a command that may fail.
func TryKubectl(t testing.TB, input string, args ...string) (string, error) {
	Registry(t)
	args = append([]string{"--namespace", Namespace, "--request-timeout", "2m"}, args...)
	cmd := exec.Command("kubectl", args...) //nolint:noctx // clean-ups run after the test's context has ended
	cmd.Stdin = strings.NewReader(input)
	output, err := cmd.CombinedOutput()
	return strings.TrimSpace(string(output)), err
}

// Options applies the files in deploy, and returns a provider's options with no more rights than those files give.
func Options(t testing.TB) kubernetes.Options {
	_, file, _, _ := runtime.Caller(0)
	Kubectl(t, "", "apply", "--namespace=", "-k", filepath.Join(filepath.Dir(file), "..", "..", "..", "deploy"))
	Kubectl(t, "", "wait", "--for=create", "serviceaccount/default")
	return kubernetes.Options{
		AgentImage: DeployImage(t, "agent"), Kubeconfig: Credentials(t, "sandbox-owner"), Repository: Registry(t) + "/images",
		Overcommit: 200, ScheduleTimeout: 5 * time.Minute, // the node is small and slow
	}
}

// UnderRunsc returns opts, changed to use the cluster's RuntimeClass for gVisor.
func UnderRunsc(opts kubernetes.Options) kubernetes.Options {
	opts.RuntimeClass = "gvisor"
	opts.Isolation = provider.UserKernel
	return opts
}

// Credentials writes a kubeconfig for a service account of the default namespace, and returns the file's path.
func Credentials(t testing.TB, account string) string {
	token := Kubectl(t, "", "create", "token", "--namespace", "default", "--duration", "24h", account)
	config, err := clientcmd.NewDefaultClientConfigLoadingRules().Load()
	require.NoError(t, err)
	config.AuthInfos = map[string]*clientcmdapi.AuthInfo{config.Contexts[config.CurrentContext].AuthInfo: {Token: token}}
	path := filepath.Join(t.TempDir(), "kubeconfig")
	require.NoError(t, clientcmd.WriteToFile(*config, path))
	return path
}

// DeployImage pushes "agent" or "serve", which scripts/setup has built from deploy/Dockerfile, and returns its
// reference.
func DeployImage(t testing.TB, name string) string {
	return Push(t, "docker-archive:"+testenv.Image(t, name+".tar"), name)
}

// Push puts a local image in the cluster's registry, and returns its reference there.
func Push(t testing.TB, local, repository string) string {
	dirs := provider.Dirs{Work: t.TempDir(), Cache: testenv.TempDir(t)}
	cfg := provider.Config{Image: local, Dirs: dirs, Progress: func(provider.Progress) {}}
	_, pinned, err := image.Pin(t.Context(), cfg, Registry(t)+"/"+repository)
	require.NoError(t, err)
	return pinned
}

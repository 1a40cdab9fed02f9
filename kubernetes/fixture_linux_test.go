//go:build sandbox_kubernetes

package kubernetes_test

import (
	"net"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/internal/testutil/clustertest"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider"
)

const maxWait = 5 * time.Minute

var kubectl = clustertest.Kubectl

func busybox(t testing.TB, more ...imagetest.Entry) string {
	program, err := os.ReadFile(testenv.Tool(t, "busybox"))
	require.NoError(t, err)
	layer := imagetest.Tar(t, append(more, imagetest.File("bin/sh", 0o755, string(program)))...)
	return imagetest.Write(t, imagetest.Image{Layers: [][]byte{layer}})
}

func openWith(t testing.TB, cfg sandbox.Config) *sandbox.Manager {
	cfg.StateDir, cfg.CacheDir = testenv.TempDir(t), testenv.CacheDir(t)
	if cfg.DefaultImage == "" {
		cfg.DefaultImage = busybox(t)
	}
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

func open(t testing.TB, opts kubernetes.Options) *sandbox.Manager {
	return openWith(t, sandbox.Config{Providers: []provider.Provider{kubernetes.New(opts)}})
}

func try(t testing.TB, m *sandbox.Manager, spec sandbox.Spec) (sandbox.Sandbox, error) {
	spec.Isolation = sandbox.Container | sandbox.UserKernel
	return m.Create(t.Context(), spec)
}

func create(t testing.TB, m *sandbox.Manager, spec sandbox.Spec) sandbox.Sandbox {
	t.Helper()
	sb, err := try(t, m, spec)
	require.NoError(t, err)
	return sb
}

func shell(script string) sandbox.Cmd { return sandbox.Cmd{Args: []string{"sh", "-c", script}} }

func output(t testing.TB, sb sandbox.Sandbox, script string) string {
	t.Helper()
	result, err := sb.Exec(t.Context(), shell(script))
	require.NoError(t, err)
	require.Zero(t, result.ExitCode, "%s", result.Stderr)
	return strings.TrimSpace(string(result.Stdout))
}

func podOf(sb sandbox.Sandbox) string { return "sandbox-" + sb.Info().ID }

func awaitEnd(t *testing.T, sb sandbox.Sandbox) error {
	t.Helper()
	select {
	case <-sb.Done():
	case <-time.After(maxWait):
		require.FailNow(t, "the sandbox did not end")
	}
	require.ErrorIs(t, sb.Err(), sandbox.ErrDead)
	return sb.Err()
}

func awaitNoPods(t *testing.T) {
	t.Helper()
	require.Eventually(t, func() bool { return kubectl(t, "", "get", "pods", "-o", "name") == "" }, maxWait, time.Second)
}

// A wire is the way to the API server, which a test can cut.
type wire struct {
	mu     sync.Mutex
	conns  []net.Conn
	isDown bool
}

// tap changes a kubeconfig to go by a wire.
func tap(t *testing.T, kubeconfig string) *wire {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	w := new(wire)
	t.Cleanup(func() {
		listener.Close()
		w.cut(true)
	})
	config, err := clientcmd.LoadFromFile(kubeconfig)
	require.NoError(t, err)
	cluster := config.Clusters[config.Contexts[config.CurrentContext].Cluster]
	server, err := url.Parse(cluster.Server)
	require.NoError(t, err)
	cluster.Server, cluster.TLSServerName = "https://"+listener.Addr().String(), server.Hostname()
	require.NoError(t, clientcmd.WriteToFile(*config, kubeconfig))
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			w.join(near, net.JoinHostPort(server.Hostname(), "443"))
		}
	}()
	return w
}

func (w *wire) join(near net.Conn, server string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.isDown {
		if far, err := net.Dial("tcp", server); err == nil {
			w.conns = append(w.conns, near, far)
			go relay.Join(near, far)
			return
		}
	}
	near.Close()
}

func (w *wire) cut(staysDown bool) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, conn := range w.conns {
		conn.Close()
	}
	w.conns, w.isDown = nil, staysDown
}

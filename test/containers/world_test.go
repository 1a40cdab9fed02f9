//go:build sandbox_containers && linux

package containers

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/internal/testutil/testenv"
	"github.com/sandbox/sandbox/provider"
)

const (
	layoutName = "containers-layout"
	// webImage has busybox, a page in /www, and fetch, which is an HTTP client that checks certificates.
	webImage = "registry.test/web:1"
	// token is the real value of the secret TOKEN.
	token = "dummy-token-that-stays-outside"
)

// A world is a manager with one provider, and the mocks that its guests can reach.
type world struct {
	*sandbox.Manager
	registry *imagetest.Registry
	spec     sandbox.Spec
	// persistence is the most that the engine must keep of a sandbox that has containers.
	persistence sandbox.Persistence
	// deniedCalls counts the requests that have reached the host that the policy denies.
	deniedCalls atomic.Int32
}

// newWorld opens a manager for p, whose guests have the OCI layout as their image.
func newWorld(t *testing.T, p sandbox.Provider, layout string, persistence sandbox.Persistence) *world {
	m, err := sandbox.Open(t.Context(), sandbox.Config{
		Providers: []sandbox.Provider{p}, StateDir: testenv.TempDir(t), CacheDir: testenv.CacheDir(t),
		MemoryDir: testenv.MemoryDir(t),
	})
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	w := &world{Manager: m, registry: imagetest.StartRegistry(t, false), persistence: persistence}
	w.spec = sandbox.Spec{
		Image: "oci:" + layout, Require: []sandbox.Feature{provider.Containers}, Egress: w.policy(),
		Limits: sandbox.Limits{Memory: 1 << 30, Processes: 300},
	}
	images := imagetest.NewLayout(t)
	web := images.Add(imagetest.Image{Layers: [][]byte{imagetest.Tar(t, webFiles(t)...)}})
	w.registry.Push(images, web, "web", "1")
	return w
}

// policy routes three names to mocks, and denies one of them.
func (w *world) policy() egress.Policy {
	api := http.HandlerFunc(func(reply http.ResponseWriter, r *http.Request) {
		fmt.Fprint(reply, "authorized=", r.Header.Get("Authorization") == token)
	})
	denied := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { w.deniedCalls.Add(1) })
	registry := httputil.NewSingleHostReverseProxy(&url.URL{Scheme: "http", Host: w.registry.Host})
	source := egress.Func(func(context.Context) (string, error) { return token, nil })
	return egress.Policy{
		Allow: []string{"registry.test", "api.test"},
		Deny:  []string{"denied.test"},
		Routes: []egress.Route{
			{Host: "registry.test", Handler: registry},
			{Host: "api.test", Handler: api},
			{Host: "denied.test", Handler: denied},
		},
		Secrets: []egress.Secret{{Name: "TOKEN", For: []string{"api.test"}, Source: source}},
	}
}

// webFiles returns the files of webImage.
func webFiles(t *testing.T) []imagetest.Entry {
	fetch := filepath.Join(t.TempDir(), "fetch")
	const fetchPackage = "github.com/sandbox/sandbox/provider/providertest/internal/fetch"
	require.NoError(t, gobuild.Build(t.Context(), fetchPackage, fetch, false))
	files := []imagetest.Entry{
		imagetest.File("bin/", 0o755, ""), imagetest.File("www/", 0o755, ""),
		program(t, "bin/busybox", testenv.Tool(t, "busybox")), program(t, "bin/fetch", fetch),
		imagetest.File("www/index.html", 0o644, "hello"),
	}
	for _, name := range []string{"sh", "httpd"} {
		files = append(files, imagetest.Symlink("bin/"+name, "busybox"))
	}
	return files
}

// program returns an entry that has the contents of a host's file.
func program(t *testing.T, name, from string) imagetest.Entry {
	contents, err := os.ReadFile(from)
	require.NoError(t, err)
	return imagetest.File(name, 0o755, string(contents))
}

// A guest is a sandbox whose methods fail a test.
type guest struct {
	sandbox.Sandbox
	t *testing.T
}

// create starts a sandbox that ends with the test.
func (w *world) create(t *testing.T, spec sandbox.Spec) guest {
	sb, err := w.Create(t.Context(), spec)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, sb.Close()) })
	return guest{sb, t}
}

// pauseAndResume returns the sandbox that takes the place of g, which has the given name.
func (w *world) pauseAndResume(g guest, name string, changes sandbox.Spec) guest {
	require.NoError(g.t, g.Pause(g.t.Context()))
	changes.Egress = w.spec.Egress
	sb, err := w.Resume(g.t.Context(), name, changes)
	require.NoError(g.t, err)
	g.t.Cleanup(func() { assert.NoError(g.t, sb.Close()) })
	return guest{sb, g.t}
}

// in returns g for use in a subtest.
func (g guest) in(t *testing.T) guest { return guest{g.Sandbox, t} }

// try runs a script, and returns its exit code and all that it wrote.
func (g guest) try(script string) (code int, output string) {
	g.t.Helper()
	result, err := g.Exec(g.t.Context(), sandbox.Cmd{Args: []string{"sh", "-ec", script}, Timeout: 10 * time.Minute})
	if result.ExitCode == 0 {
		require.NoError(g.t, err, script)
	}
	return result.ExitCode, strings.TrimSpace(string(result.Stdout) + string(result.Stderr))
}

// run is try for a script that must succeed.
func (g guest) run(script string) string {
	g.t.Helper()
	code, output := g.try(script)
	require.Zero(g.t, code, "%s\n%s", script, output)
	return output
}

// startDocker starts dockerd with no options, and waits for it. In an emulated host, dockerd gives up on containerd
// unless that is in the page cache already, and nothing else takes the processor.
func (g guest) startDocker() {
	g.t.Helper()
	g.run(`cat /usr/bin/containerd /usr/sbin/dockerd >/dev/null
		: >/var/log/dockerd.log
		dockerd >>/var/log/dockerd.log 2>&1 &
		until grep -q 'API listen on' /var/log/dockerd.log; do
			kill -0 $! || { tail /var/log/dockerd.log; exit 1; }
			sleep 2
		done`)
}

// assertServes checks that the host gets webImage's page from a port of the guest.
func (g guest) assertServes(port int) {
	g.t.Helper()
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) { return g.Dial(ctx, port) }
	client := &http.Client{Transport: &http.Transport{DialContext: dial, DisableKeepAlives: true}, Timeout: time.Minute}
	assert.EventuallyWithT(g.t, func(c *assert.CollectT) {
		response, err := client.Get("http://guest.test/")
		require.NoError(c, err)
		defer response.Body.Close()
		page, err := io.ReadAll(response.Body)
		require.NoError(c, err)
		assert.Equal(c, "hello", string(page))
	}, time.Minute, 100*time.Millisecond)
}

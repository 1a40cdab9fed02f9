package preview_test

import (
	"context"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/server/preview"
)

// site is a manager, and a preview of its sandbox "app".
type site struct {
	*testing.T
	manager *sandbox.Manager
	web     *httptest.Server
	starts  atomic.Int32
}

// newSite leaves "app" paused, with a server that takes a moment to listen.
func newSite(t *testing.T, spec sandbox.Spec) *site {
	program := filepath.Join(t.TempDir(), "echo")
	require.NoError(t, gobuild.Build(t.Context(), "../e2b/testdata/echo", program, false))
	echo, err := os.ReadFile(program)
	require.NoError(t, err)
	m, err := sandbox.Open(t.Context(), exampletest.Config(t))
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	spec.Name, spec.Image = "app", exampletest.Image(t, imagetest.File("server", 0o755, string(echo)))
	spec.Limits.Memory = 128 << 20
	sb, err := m.Create(t.Context(), spec)
	require.NoError(t, err)
	require.NoError(t, sb.Close())

	s := &site{T: t, manager: m}
	start := func(ctx context.Context, sb sandbox.Sandbox) error {
		s.starts.Add(1)
		p, err := sb.Start(ctx, sandbox.Cmd{Args: []string{"sh", "-c", "sleep 0.2; exec /server"}})
		if err == nil {
			p.Detach()
		}
		return err
	}
	s.web = httptest.NewServer(&preview.Handler{
		Wake: preview.Resume(m, "app", sandbox.Spec{}, start), Port: 8000, PortWait: 5 * time.Minute,
	})
	t.Cleanup(s.web.Close)
	return s
}

func (s *site) get(path string) (*http.Response, string) {
	r, err := http.NewRequestWithContext(s.Context(), http.MethodGet, s.web.URL+path, nil)
	require.NoError(s, err)
	r.Host = "app.test"
	response, err := s.web.Client().Do(r)
	require.NoError(s, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(s, err)
	return response, string(body)
}

func (s *site) awaitSleep() {
	require.Eventually(s, func() bool {
		all, err := s.manager.List(s.Context(), nil)
		return err == nil && all[0].State == sandbox.Paused
	}, 5*time.Minute, 20*time.Millisecond)
}

func TestAPreviewSleepsAndWakesOnTheTaggedEngine(t *testing.T) {
	s := newSite(t, sandbox.Spec{Persistence: sandbox.Memory, IdleTimeout: time.Second})
	var requests sync.WaitGroup
	for range 8 {
		requests.Go(func() {
			response, body := s.get("/a%2Fb?q=1;2") //nolint:bodyclose // get has closed it
			assert.Contains(t, body, "app.test /a%2Fb?q=1;2")
			assert.Equal(t, "a=b; Path=/", response.Header.Get("Set-Cookie"))
		})
	}
	requests.Wait()
	s.awaitSleep()

	socket, _, err := websocket.Dial(t.Context(), s.web.URL+"/socket", nil) //nolint:bodyclose // the socket owns it
	require.NoError(t, err)
	defer socket.CloseNow()
	require.NoError(t, socket.Write(t.Context(), websocket.MessageText, []byte("hello")))
	_, echoed, err := socket.Read(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "hello", string(echoed))
	assert.EqualValues(t, 1, s.starts.Load(), "the server came back with the memory")
	s.awaitSleep() // although the socket is open
}

func TestWithoutMemoryTheServerIsStartedAgain(t *testing.T) {
	s := newSite(t, sandbox.Spec{Persistence: sandbox.Filesystem})
	for starts := range 2 {
		response, _ := s.get("/") //nolint:bodyclose // get has closed it
		assert.Equal(t, http.StatusOK, response.StatusCode)
		assert.EqualValues(t, starts+1, s.starts.Load())
		require.NoError(t, s.manager.Stop(t.Context(), "app"))
	}
	require.NoError(t, s.manager.Remove(t.Context(), "app"))
	response, body := s.get("/") //nolint:bodyclose // get has closed it
	assert.Equal(t, http.StatusNotFound, response.StatusCode)
	assert.Equal(t, "Not Found\n", body)
}

//go:build linux

package image

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/distribution/reference"
	"github.com/opencontainers/go-digest"
	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/internal/testutil/imagetest"
	"github.com/sandbox/sandbox/provider"
)

// A mock is a registry with one tag, whose answers a test can replace.
type mock struct {
	layout *imagetest.Layout
	server *httptest.Server
	ref    string

	mu     sync.Mutex
	tagged ocispec.Descriptor
	answer func(http.ResponseWriter, *http.Request) (answered bool)
}

func startMock(t *testing.T) *mock {
	m := &mock{layout: imagetest.NewLayout(t)}
	m.tagged = m.layout.Add(saying(t, "pulled"))
	m.server = httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.answer == nil || !m.answer(w, r) {
			m.serve(w, r)
		}
	}))
	t.Cleanup(m.server.Close)
	m.ref = m.server.Listener.Addr().String() + "/app:1"
	return m
}

func (m *mock) serve(w http.ResponseWriter, r *http.Request) {
	d := digest.Digest(path.Base(r.URL.Path))
	if d == "1" {
		d = m.tagged.Digest
		w.Header().Set("Docker-Content-Digest", d.String())
	}
	w.Header().Set("Content-Type", m.tagged.MediaType)
	http.ServeFile(w, r, m.layout.BlobPath(d))
}

func (m *mock) endpoint(ctx context.Context, t *testing.T) *endpoint {
	name, err := reference.ParseDockerRef(m.ref)
	require.NoError(t, err)
	return newEndpoint(ctx, name)
}

func (m *mock) set(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

// on has answer take the requests whose paths hold part.
func (m *mock) on(part string, answer http.HandlerFunc) {
	m.set(func() {
		m.answer = func(w http.ResponseWriter, r *http.Request) bool {
			matches := strings.Contains(r.URL.Path, part)
			if matches {
				answer(w, r)
			}
			return matches
		}
	})
}

func TestALoginDoesNotFollowARedirect(t *testing.T) {
	f, m := newFixture(t), startMock(t)
	var served atomic.Int32
	storage := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		served.Add(1)
		assert.Empty(t, r.Header.Get("Authorization"))
		m.serve(w, r)
	}))
	defer storage.Close()
	m.on("/", func(w http.ResponseWriter, r *http.Request) {
		switch _, password, _ := r.BasicAuth(); {
		case password != imagetest.Password:
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		case strings.HasPrefix(r.URL.Path, "/v2/"):
			http.Redirect(w, r, "/moved"+r.URL.Path, http.StatusTemporaryRedirect)
		default:
			http.Redirect(w, r, storage.URL+r.URL.Path, http.StatusTemporaryRedirect)
		}
	})
	config := fmt.Sprintf(`{"auths":{%q:{"username":%q,"password":%q}}}`, m.server.URL, imagetest.User, imagetest.Password)
	require.NoError(t, os.WriteFile(filepath.Join(os.Getenv("DOCKER_CONFIG"), "config.json"), []byte(config), 0o600))
	f.says(m.ref, "pulled")
	assert.Positive(t, served.Load())
}

func TestARedirectDoesNotUseTheLoginForAnotherRegistry(t *testing.T) {
	f, public, private := newFixture(t), startMock(t), startMock(t)
	public.on("/", func(w http.ResponseWriter, r *http.Request) {
		http.Redirect(w, r, private.server.URL+r.URL.Path, http.StatusTemporaryRedirect)
	})
	private.on("/", func(w http.ResponseWriter, r *http.Request) {
		assert.Empty(t, r.Header.Get("Authorization"))
		w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
		w.WriteHeader(http.StatusUnauthorized)
	})
	config := fmt.Sprintf(`{"auths":{%q:{"username":%q,"password":%q}}}`, private.server.URL, imagetest.User,
		imagetest.Password)
	require.NoError(t, os.WriteFile(filepath.Join(os.Getenv("DOCKER_CONFIG"), "config.json"), []byte(config), 0o600))
	_, err := f.prepare(public.ref)
	assert.ErrorIs(t, err, provider.ErrImageNotFound)
}

func TestABrokenDownloadIsResumed(t *testing.T) {
	m := startMock(t)
	var manifest ocispec.Manifest
	m.layout.Read(m.tagged, &manifest)
	layer, err := os.ReadFile(m.layout.BlobPath(manifest.Layers[1].Digest))
	require.NoError(t, err)
	halfRead, resumed := make(chan struct{}), make(chan string, 1)
	m.on(manifest.Layers[1].Digest.String(), func(w http.ResponseWriter, r *http.Request) {
		if from := r.Header.Get("Range"); from != "" {
			resumed <- from
			m.serve(w, r)
			return
		}
		conn, _, err := http.NewResponseController(w).Hijack()
		if assert.NoError(t, err) {
			fmt.Fprintf(conn, "HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s", len(layer), layer[:1000])
			<-halfRead
			assert.NoError(t, conn.(*net.TCPConn).SetLinger(0))
			conn.Close()
		}
	})
	began := sync.OnceFunc(func() { close(halfRead) })
	fetcher, err := m.endpoint(t.Context(), t).Fetcher(t.Context(), m.ref)
	require.NoError(t, err)
	defer began()
	body, err := fetcher.Fetch(withoutLogging(t.Context()), manifest.Layers[1])
	require.NoError(t, err)
	defer body.Close()
	_, err = io.ReadFull(body, make([]byte, 1000))
	require.NoError(t, err)
	began()
	rest, err := io.ReadAll(body)
	require.NoError(t, err)
	assert.Equal(t, layer[1000:], rest)
	assert.Equal(t, "bytes=1000-", <-resumed)
}

func TestATagThatHasMovedIsAskedForAgain(t *testing.T) {
	f, m := newFixture(t), startMock(t)
	f.says(m.ref, "pulled")
	require.NoError(t, os.RemoveAll(filepath.Join(f.cache, "images", "origins")))
	require.NoError(t, os.Remove(m.layout.BlobPath(m.tagged.Digest)))
	m.set(func() { m.tagged = m.layout.Add(saying(t, "moved")) })
	f.says(m.ref, "moved")
}

func TestARegistrysRefusalIsExplained(t *testing.T) {
	answer := func(status int, header, value, body string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Docker-Content-Digest", digest.FromString("").String())
			w.Header().Set(header, value)
			w.WriteHeader(status)
			fmt.Fprint(w, body)
		}
	}
	storage := func(status int) http.HandlerFunc {
		server := httptest.NewServer(answer(status, "Server", "storage", ""))
		t.Cleanup(server.Close)
		return answer(http.StatusFound, "Location", server.URL+"/blob?signature=dummy", "")
	}
	for _, c := range []struct {
		part   string
		answer http.HandlerFunc
		kind   error
		want   string
	}{
		{"manifests", answer(429, "Retry-After", "3600", ""), nil, "rate limit"},
		{"manifests", answer(429, "Server", "registry", `{"errors":[{"code":"TOOMANYREQUESTS","message":"100 a day"}]}`),
			nil, "100 a day"},
		{"blobs", answer(429, "Server", "registry", "slow\x1b down"), nil, `slow\x1b down`},
		{"manifests", answer(403, "Server", "registry", `{"errors":[{"code":"DENIED","message":"unpaid\u001b"}]}`),
			provider.ErrImageNotFound, `unpaid\x1b`},
		{"manifests", answer(200, "Content-Length", "5000000", ""), provider.ErrLimit, "4 MiB"},
		{"blobs", answer(404, "Server", "registry", ""), provider.ErrBadImage, "has lost blob"},
		{"blobs", answer(200, "Content-Length", "100", ""), nil, "kept breaking off"},
		{"blobs", storage(403), nil, "403 Forbidden"},
		{"blobs", storage(400), nil, "400 Bad Request"},
	} {
		m := startMock(t)
		m.on(c.part, c.answer)
		_, err := newFixture(t).prepare(m.ref)
		require.ErrorContains(t, err, c.want)
		assert.NotContains(t, err.Error(), "signature")
		if c.kind != nil {
			assert.ErrorIs(t, err, c.kind)
		} else {
			assert.NotErrorIs(t, err, provider.ErrImageNotFound)
		}
	}
}

func TestAForeignLayerIsNotFetched(t *testing.T) {
	m := startMock(t)
	var manifest ocispec.Manifest
	m.layout.Read(m.tagged, &manifest)
	manifest.Layers[0].Digest = digest.FromString("foreign")
	manifest.Layers[0].URLs = []string{m.server.URL + "/elsewhere"}
	m.set(func() { m.tagged = m.layout.Document(manifest.MediaType, manifest) })
	m.on("elsewhere", func(http.ResponseWriter, *http.Request) { t.Error("it was fetched") })
	newFixture(t).refuses(m.ref, provider.ErrBadImage, "outside the registry")
}

// A stub stands for the network, so that nothing is dialled.
type stub func(*http.Request) *http.Response

func (s stub) RoundTrip(r *http.Request) (*http.Response, error) { return s(r), nil }

func respond(status int, retryAfter string) *http.Response {
	return &http.Response{StatusCode: status, Header: http.Header{"Retry-After": {retryAfter}}, Body: http.NoBody}
}

func ask(t *testing.T, through *transport, method, url string, body io.Reader) error {
	req, err := http.NewRequestWithContext(t.Context(), method, url, body)
	require.NoError(t, err)
	resp, err := through.RoundTrip(req)
	if err != nil {
		return err
	}
	defer resp.Body.Close()
	_, err = io.ReadAll(resp.Body)
	return err
}

func TestPlainHTTPStaysOnLoopback(t *testing.T) {
	network := stub(func(*http.Request) *http.Response { return respond(200, "") })
	local, remote := &transport{next: network, onLoopback: true}, &transport{next: network}
	assert.NoError(t, ask(t, local, "GET", "http://[::1]:5000/", nil))
	assert.NoError(t, ask(t, remote, "GET", "https://registry.test/", nil))
	assert.ErrorIs(t, ask(t, local, "GET", "http://registry.test/", nil), errPlainHTTP)
	assert.ErrorIs(t, ask(t, remote, "GET", "http://registry.test/", nil), errPlainHTTP)
	assert.ErrorIs(t, ask(t, remote, "GET", "http://localhost/", nil), errPlainHTTP)
}

func TestABusyRegistryIsWaitedFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var asked int
		busy := func(times, status int, retryAfter string) (time.Duration, error) {
			asked = 0
			began := time.Now()
			err := ask(t, &transport{next: stub(func(r *http.Request) *http.Response {
				form, _ := io.ReadAll(r.Body)
				assert.Equal(t, "form", string(form))
				asked++
				if asked > times {
					return respond(200, "")
				}
				return respond(status, retryAfter)
			})}, "POST", "https://registry.test/token", strings.NewReader("form"))
			return time.Since(began), err
		}
		for _, retryAfter := range []string{time.Now().Add(7 * time.Second).UTC().Format(http.TimeFormat), "7"} {
			took, err := busy(1, 429, retryAfter)
			require.NoError(t, err)
			assert.Equal(t, 7*time.Second, took)
		}
		_, err := busy(1, 429, "3600")
		assert.ErrorContains(t, err, "a wait of 1h")
		assert.Equal(t, 1, asked)
		for _, retryAfter := range []string{"", "30"} {
			took, err := busy(1, 429, retryAfter)
			assert.ErrorContains(t, err, "429 Too Many Requests")
			assert.Zero(t, took)
		}

		took, err := busy(1000, 502, "0")
		assert.ErrorContains(t, err, "502 Bad Gateway")
		assert.LessOrEqual(t, took, maxRetryWait)
		assert.InDelta(t, 8, asked, 1)
	})
}

package e2b_test

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/exampletest"
	"github.com/sandbox/sandbox/server/e2b"
)

const aliceKey, bobKey = "e2b_dummy_key_of_tenant_a", "e2b_dummy_key_of_tenant_b"

// A fixture is a server in this process, with two tenants and a template that has a shell.
type fixture struct {
	*testing.T
	manager *sandbox.Manager
	opts    e2b.Options
	server  *e2b.Server
	web     *httptest.Server
}

func newFixture(t *testing.T, adjust func(*e2b.Options)) *fixture {
	cfg := exampletest.Config(t)
	cfg.Budget.Overcommit = 1000
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	f := &fixture{T: t, manager: m, opts: e2b.Options{
		Dir: filepath.Join(cfg.StateDir, "e2b"), Keys: map[string]string{"a": aliceKey, "b": bobKey}, Domain: "guests.test",
		Templates: map[string]e2b.Template{"base": {Spec: sandbox.Spec{
			Image: exampletest.Image(t), Limits: sandbox.Limits{Memory: 128 << 20},
			Egress: egress.Policy{Allow: []string{"*.open.test"}},
		}}},
	}}
	if adjust != nil {
		adjust(&f.opts)
	}
	f.start()
	t.Cleanup(f.stop)
	return f
}

func (f *fixture) start() {
	var err error
	f.server, err = e2b.New(f.Context(), f.manager, f.opts)
	require.NoError(f, err)
	f.web = httptest.NewServer(f.server)
}

func (f *fixture) stop() {
	assert.NoError(f, f.server.Shutdown(context.Background()))
	f.web.Close()
}

// only returns a tenant's first running sandbox.
func (f *fixture) only(tenant string) sandbox.Sandbox {
	m, err := f.manager.In(tenant)
	require.NoError(f, err)
	return m.Find(nil)[0]
}

type answer struct {
	status int
	header http.Header
	text   string
}

func (f *fixture) request(route string, body io.Reader, header ...string) *http.Request {
	method, path, _ := strings.Cut(route, " ")
	r, err := http.NewRequestWithContext(f.Context(), method, f.web.URL+path, body)
	require.NoError(f, err)
	r.Header.Set("Content-Type", "application/json")
	for pair := range slices.Chunk(header, 2) {
		r.Header.Set(pair[0], pair[1])
		if pair[0] == "Host" {
			r.Host = pair[1]
		}
	}
	return r
}

// ask takes a route as "METHOD /PATH", and headers as names and values.
func (f *fixture) ask(route, body string, header ...string) answer {
	f.Helper()
	response, err := f.web.Client().Do(f.request(route, strings.NewReader(body), header...))
	require.NoError(f, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(f, err)
	return answer{response.StatusCode, response.Header, string(text)}
}

func (f *fixture) as(key, route, body string) answer {
	f.Helper()
	return f.ask(route, body, "X-Api-Key", key)
}

func (a answer) must(t testing.TB, status int) answer {
	t.Helper()
	require.Equal(t, status, a.status, a.text)
	return a
}

// A box is a sandbox, as its client knows it.
type box struct {
	*fixture
	ID      string `json:"sandboxID"`
	Access  string `json:"envdAccessToken"`
	Traffic string `json:"trafficAccessToken"`
}

func (f *fixture) create(key, members string) box {
	f.Helper()
	b := box{fixture: f}
	created := f.as(key, "POST /v2/sandboxes", `{"templateID": "base", "timeout": 3600`+members+`}`).
		must(f, http.StatusCreated)
	require.NoError(f, json.Unmarshal([]byte(created.text), &b))
	return b
}

func (b box) call(route, body string, header ...string) answer {
	b.Helper()
	return b.ask(route, body, append(header, "E2b-Sandbox-Id", b.ID, "X-Access-Token", b.Access)...)
}

// startIdle starts a process that only waits, in the first tenant's sandbox.
func (b box) startIdle(label string) { require.NoError(b, b.tryIdle(label)) }

func (b box) tryIdle(label string) error {
	p, err := b.only("a").Start(b.Context(),
		sandbox.Cmd{Args: []string{"sh", "-c", "read line"}, Label: label, OpenStdin: true})
	if err == nil {
		p.Detach()
	}
	return err
}

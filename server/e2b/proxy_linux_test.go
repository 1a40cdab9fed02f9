package e2b_test

import (
	"net/http"
	"path/filepath"
	"testing"

	"github.com/coder/websocket"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
)

// serveEcho starts testdata/echo in the tenant's one sandbox.
func (f *fixture) serveEcho(tenant string) {
	sb, program := f.only(tenant), filepath.Join(f.TempDir(), "echo")
	require.NoError(f, gobuild.Build(f.Context(), "./testdata/echo", program, false))
	require.NoError(f, sb.Files().CopyIn(f.Context(), program, "/echo"))
	_, err := sb.Start(f.Context(), sandbox.Cmd{Args: []string{"/echo"}})
	require.NoError(f, err)
	require.NoError(f, sb.WaitForPort(f.Context(), 8000))
}

func TestAGuestsPortsAreApartFromTheAPI(t *testing.T) {
	f := newFixture(t, nil)
	b, public := f.create(aliceKey, ""),
		f.create(bobKey, `, "network": {"allowPublicTraffic": true, "maskRequestHost": "localhost:${PORT}"}`)
	f.serveEcho("a")
	f.serveEcho("b")
	host := "8000-" + b.ID + ".guests.test"

	seen := f.ask("GET /v2/sandboxes?a;b", "", "Host", host+":1234", "E2b-Traffic-Access-Token", b.Traffic,
		"X-Api-Key", aliceKey, "X-Access-Token", b.Access, "Authorization", "Bearer "+public.Access, "X-Own", "its own",
		"Cookie", "t="+b.Access+"; u=v", "Referer", "http://a.test/?k="+aliceKey+"&l", "X-Two", aliceKey+", x").
		must(t, http.StatusOK)
	assert.Contains(t, seen.text, "/v2/sandboxes?a;b", "the guest answers, and not the API")
	assert.Contains(t, seen.text, "its own")
	for _, secret := range []string{aliceKey, b.Access, b.Traffic, public.Access} {
		assert.NotContains(t, seen.text, secret)
	}
	assert.Equal(t, "a=b; Path=/", seen.header.Get("Set-Cookie"))
	assert.Regexp(t, `(?s)^localhost:8000 .*the guest's own key`,
		f.ask("GET /", "", "Host", "8000-"+public.ID+".guests.test", "X-Api-Key", "the guest's own key").text)
	assert.Contains(t, f.ask("GET /", "", "Host", "8001-"+public.ID+".guests.test").must(t, http.StatusBadGateway).text,
		"port is not open")
	b.call("GET /files?path=/echo", "", "E2b-Sandbox-Port", "8000").must(t, http.StatusBadRequest)

	b.call("POST /files?path=/page.html", "<script>alert(1)</script>").must(t, http.StatusOK)
	page := b.call("GET /files?path=/page.html", "").header
	assert.Equal(t, []string{"application/octet-stream", "nosniff", "default-src 'none'; sandbox"},
		[]string{page.Get("Content-Type"), page.Get("X-Content-Type-Options"), page.Get("Content-Security-Policy")})

	//nolint:bodyclose // it belongs to conn
	conn, _, err := websocket.Dial(t.Context(), f.web.URL+"/socket", &websocket.DialOptions{
		Host: host, HTTPHeader: http.Header{"E2b-Traffic-Access-Token": {b.Traffic}},
	})
	require.NoError(t, err)
	defer conn.CloseNow()
	require.NoError(t, conn.Write(t.Context(), websocket.MessageText, []byte("there and back")))
	_, message, err := conn.Read(t.Context())
	require.NoError(t, err)
	assert.Equal(t, "there and back", string(message))
	f.as(aliceKey, "DELETE /sandboxes/"+b.ID, "").must(t, http.StatusNoContent)
	_, _, err = conn.Read(t.Context())
	assert.Error(t, err)
}

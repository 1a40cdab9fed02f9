package providertest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	ocispec "github.com/opencontainers/image-spec/specs-go/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/gobuild"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
	"github.com/sandbox/sandbox/provider"
)

var egressCases = []testCase{
	needing("OnlyWhatIsAllowedIsReached", allowedHosts, provider.Egress),
	needing("SecretsStayOutside", secretsStayOutside, provider.Egress),
	needing("APolicyCanComeLater", laterPolicy, provider.Egress),
	needing("AnyPortIsCaptured", anyPort, provider.Egress, provider.Ports),
}

// outside keeps the suite's gateways from all but its own mocks, and records their events.
type outside struct {
	mu     sync.Mutex
	events []egress.Event
}

func (o *outside) options() egress.Options {
	return egress.Options{Resolver: o, OnEvent: func(event egress.Event) {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.events = append(o.events, event)
	}}
}

func (*outside) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return nil, errors.New("the suite resolves no name")
}

func (b box) awaitDenial(host string, reason egress.Reason) {
	b.Helper()
	b.eventually("a denial of "+host+" is reported", func() bool {
		b.outside.mu.Lock()
		defer b.outside.mu.Unlock()
		return slices.ContainsFunc(b.outside.events, func(e egress.Event) bool {
			return e.Sandbox == b.Info().ID && e.Host == host && e.Reason == reason
		})
	})
}

// fetchImage has an HTTP client, and for Linux trusts a mock's authority.
func (e *env) fetchImage(mock *webtest.Server) string {
	wasi := !e.runsLinux()
	program := filepath.Join(e.TempDir(), gobuild.FileName(fetchPackage, wasi))
	require.NoError(e, gobuild.Build(e.ctx, fetchPackage, program, wasi))
	if wasi {
		return program
	}
	return e.imageWith(ocispec.ImageConfig{}, layer{file("bin/fetch", 0o755, readText(e, program))},
		layer{file("etc/ssl/certs/ca-certificates.crt", 0o644, string(mock.Authority))})
}

func fetch(args ...string) sandbox.Cmd { return sandbox.Cmd{Args: append([]string{"fetch"}, args...)} }

const dummySecret = "dummy-real-value"

func secretFor(host string) []egress.Secret {
	return []egress.Secret{{Name: "KEY", For: []string{host}, Source: egress.Func(func(context.Context) (string, error) { return dummySecret, nil })}}
}

// mirror answers with the host, the credentials and the body that it was sent.
func (e *env) mirror() (*webtest.Server, *transcript) {
	requests := new(transcript)
	return webtest.Start(e, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintln(requests, r.Host, r.Header.Get("Authorization"))
		if r.URL.Path == "/moved" {
			http.Redirect(w, r, "https://cdn.test/", http.StatusFound)
			return
		}
		fmt.Fprintf(w, "%s [%s] %s", r.Host, r.Header.Get("Authorization"), body)
	}), "api.test", "cdn.test"), requests
}

func allowedHosts(e *env) {
	mock, requests := e.mirror()
	tools := egress.Route{Host: "tools.test:80", Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, egress.Caller(r.Context()))
	})}
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock), Egress: egress.Policy{
		Allow: []string{"api.test", "tools.test"}, Routes: append(mock.Routes(), tools),
	}})
	assert.Equal(e, "200 api.test [] ", b.output(fetch("https://api.test")))
	assert.Equal(e, "200 "+b.Info().ID, b.output(fetch("http://tools.test")))
	for _, url := range []string{"https://cdn.test", "http://cdn.test"} {
		assert.Regexp(e, `^403 sandbox: egress to cdn.test:\d+ denied`, b.output(fetch(url)))
	}
	b.awaitDenial("cdn.test", egress.NotAllowed)
	assert.NotContains(e, requests.String(), "cdn.test")

	assert.Contains(e, b.failure(fetch("http://203.0.113.1")), "refused")
	b.awaitDenial("203.0.113.1", egress.NotAName)

	upload := fetch("https://api.test")
	data := bytes.Repeat([]byte("0123456789"), e.scaled(200_000, 5_000_000))
	upload.Stdin, upload.MaxCapture = bytes.NewReader(data), 2*len(data)
	assert.True(e, b.output(upload) == "200 api.test [] "+string(data), "a large body comes back whole")
}

func secretsStayOutside(e *env) {
	mock, requests := e.mirror()
	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")}
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock), Egress: policy})
	assert.Equal(e, "200 api.test [Bearer ****************] ", b.output(fetch("https://api.test", "Authorization", "Bearer $KEY")))
	assert.Equal(e, "api.test Bearer "+dummySecret+"\n", requests.String())
	assert.Contains(e, b.output(fetch("https://api.test", "User-Agent", "$KEY")), "403 ")

	moved := fetch("https://api.test/moved", "Authorization", "$KEY")
	assert.Contains(e, b.output(moved), "403 sandbox: egress to cdn.test")
	policy.Allow = append(policy.Allow, "cdn.test")
	require.NoError(e, b.SetEgress(e.ctx, policy))
	assert.Equal(e, "200 cdn.test [] ", b.output(moved))

	require.NoError(e, filepath.WalkDir(e.stateDir, func(path string, entry os.DirEntry, _ error) error {
		if info, err := entry.Info(); err == nil && info.Mode().IsRegular() && info.Size() < 1<<20 {
			assert.NotContains(e, readText(e, path), dummySecret, path)
		}
		return nil
	}))
}

func laterPolicy(e *env) {
	mock, _ := e.mirror()
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock)})
	b.failure(fetch("https://api.test"))
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")}))
	assert.Contains(e, b.output(fetch("https://api.test", "Authorization", "$KEY")), "200 api.test [****")
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{}))
	assert.Contains(e, b.output(fetch("https://api.test")), "403 ")
}

// tcpMock returns its address.
func (e *env) tcpMock(serve func(net.Conn)) string {
	mock, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(e, err)
	e.Cleanup(func() { mock.Close() })
	go func() {
		for conn, err := mock.Accept(); err == nil; conn, err = mock.Accept() {
			go func() {
				defer conn.Close()
				serve(conn)
			}()
		}
	}()
	return mock.Addr().String()
}

func anyPort(e *env) {
	mock := e.tcpMock(func(conn net.Conn) {
		_, _ = io.Copy(conn, io.MultiReader(strings.NewReader("start "), conn, strings.NewReader(" bye")))
	})
	b := e.create(sandbox.Spec{Egress: egress.Policy{
		Allow: []string{"db.test:5432"}, Routes: []egress.Route{{Host: "db.test:5432", Address: mock}},
	}})
	for _, port := range []int{53, 5432} {
		_, err := b.Start(e.ctx, guest("serve", fmt.Sprint(":", port)))
		require.NoError(e, err)
		require.NoError(e, b.WaitForPort(e.ctx, port), "the guest's own servers can have any port")
	}
	cmd := guest("talk", "db.test:5432")
	cmd.Stdin = strings.NewReader("query")
	assert.Equal(e, "start query bye", b.output(cmd))
	assert.Contains(e, b.failure(guest("talk", "db.test:22")), "refused")
	assert.Contains(e, b.failure(guest("datagram", "db.test:5432")), "refused")

	cmd.Stdin, cmd.OpenStdin = nil, true
	held, _ := b.started(cmd)
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{}))
	b.wait(held)
	b.awaitDenial("db.test", egress.Revoked)
}

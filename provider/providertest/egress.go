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
	newCase("OnlyWhatIsAllowedIsReached", allowedHosts, provider.Egress),
	newCase("SecretsStayOutside", secretsStayOutside, provider.Egress),
	newCase("APolicyCanComeLater", laterPolicy, provider.Egress),
	newCase("AnyPortIsCaptured", anyPort, provider.Egress, provider.Ports),
}

// An egressRecorder records the events of the suite's gateways. It is also their resolver, and finds no address, so
// that they reach nothing but the suite's mocks.
type egressRecorder struct {
	mu     sync.Mutex // guards events
	events []egress.Event
	// lookedUp has a line for each name whose SRV or TXT records were asked for.
	lookedUp syncBuffer
}

// options returns the options that connect a gateway to r.
func (r *egressRecorder) options() egress.Options {
	return egress.Options{Resolver: r, OnEvent: func(event egress.Event) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.events = append(r.events, event)
	}}
}

func (*egressRecorder) LookupNetIP(context.Context, string, string) ([]netip.Addr, error) {
	return nil, errors.New("the suite resolves no name")
}

func (r *egressRecorder) LookupSRV(_ context.Context, _, _, name string) (string, []*net.SRV, error) {
	fmt.Fprintln(&r.lookedUp, name)
	return name, []*net.SRV{{Target: "db.test.", Port: 5432}}, nil
}

// longText is every name's TXT record. It does not fit in a datagram.
var longText = strings.Repeat("text", 400)

func (r *egressRecorder) LookupTXT(_ context.Context, name string) ([]string, error) {
	fmt.Fprintln(&r.lookedUp, name)
	return []string{longText}, nil
}

// awaitDenial waits until the sandbox's gateway has reported that it denied host for reason.
func (b testSandbox) awaitDenial(host string, reason egress.Reason) {
	b.Helper()
	b.eventually("a denial of "+host+" is reported", func() bool {
		b.recorder.mu.Lock()
		defer b.recorder.mu.Unlock()
		return slices.ContainsFunc(b.recorder.events, func(e egress.Event) bool {
			return e.Sandbox == b.Info().ID && e.Host == host && e.Reason == reason
		})
	})
}

// fetchImage returns an image with the suite's HTTP client, internal/fetch. A Linux image also trusts the mock's
// certificate authority.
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

// fetch returns a command that runs the HTTP client of fetchImage.
func fetch(args ...string) sandbox.Cmd { return sandbox.Cmd{Args: append([]string{"fetch"}, args...)} }

const dummySecret = "dummy-real-value"

// secretFor returns one secret, KEY, whose value is dummySecret and may be sent to host.
func secretFor(host string) []egress.Secret {
	source := egress.Func(func(context.Context) (string, error) { return dummySecret, nil })
	return []egress.Secret{{Name: "KEY", For: []string{host}, Source: source}}
}

// startEchoServer starts a mock for api.test and cdn.test that answers with the host, the credentials and the body
// that it was sent. The buffer gets a line for each request.
func (e *env) startEchoServer() (*webtest.Server, *syncBuffer) {
	requests := new(syncBuffer)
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

// allowedHosts checks that a guest reaches the hosts of its policy and no others.
func allowedHosts(e *env) {
	mock, requests := e.startEchoServer()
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

	assert.Contains(e, b.stderrOfFailure(fetch("http://203.0.113.1")), "refused")
	b.awaitDenial("203.0.113.1", egress.NotAName)

	upload := fetch("https://api.test")
	data := bytes.Repeat([]byte("0123456789"), e.scaled(200_000, 5_000_000))
	upload.Stdin = bytes.NewReader(data)
	upload.MaxCapture = 2 * len(data)
	assert.True(e, b.output(upload) == "200 api.test [] "+string(data), "a large body comes back whole")
}

// secretsStayOutside checks that a secret reaches only its own host, and neither the guest nor the state directory.
func secretsStayOutside(e *env) {
	mock, requests := e.startEchoServer()
	policy := egress.Policy{Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: secretFor("api.test")}
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock), Egress: policy})
	assert.Equal(e, "200 api.test [Bearer ****************] ",
		b.output(fetch("https://api.test", "Authorization", "Bearer $KEY")))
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

// laterPolicy checks that SetEgress can grant egress to a running sandbox, and take it away.
func laterPolicy(e *env) {
	mock, _ := e.startEchoServer()
	b := e.create(sandbox.Spec{Image: e.fetchImage(mock)})
	b.stderrOfFailure(fetch("https://api.test"))
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{
		Allow:   []string{"api.test"},
		Routes:  mock.Routes(),
		Secrets: secretFor("api.test"),
	}))
	assert.Contains(e, b.output(fetch("https://api.test", "Authorization", "$KEY")), "200 api.test [****")
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{}))
	assert.Contains(e, b.output(fetch("https://api.test")), "403 ")
}

// startTCPMock starts a server on loopback that calls serve for each connection, and returns its address.
func (e *env) startTCPMock(serve func(net.Conn)) string {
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

// anyPort checks that egress works for plain TCP on any port, and that a revocation ends an open connection.
func anyPort(e *env) {
	mock := e.startTCPMock(func(conn net.Conn) {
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
	assert.Contains(e, b.stderrOfFailure(guest("talk", "db.test:22")), "refused")
	assert.Contains(e, b.stderrOfFailure(guest("datagram", "db.test:5432")), "refused")

	cmd.Stdin = nil
	cmd.OpenStdin = true
	held, _ := b.startAndAwait(cmd)
	require.NoError(e, b.SetEgress(e.ctx, egress.Policy{}))
	b.wait(held)
	b.awaitDenial("db.test", egress.Revoked)
}

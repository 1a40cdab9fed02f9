package egress

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A world is a made-up internet. Its resolver and dialer only record, and lead
// nowhere but to the mocks that a test has started on loopback.
type world struct {
	*testing.T
	*Gateway
	authority *Identity

	mu              sync.Mutex
	answers         map[string][][]string // each look-up takes the next
	servers         map[string]string
	lookups, dialed []string
	events          []Event
}

const (
	publicAddress = "203.0.113.7"
	ownAddress    = "203.0.113.99"
	stalling      = "2001:db8::1"
)

func pool(t *testing.T, identities ...*Identity) *x509.CertPool {
	roots := x509.NewCertPool()
	for _, id := range identities {
		require.True(t, roots.AppendCertsFromPEM(id.Certificate()))
	}
	return roots
}

func newWorld(t *testing.T, policy Policy, adjust ...func(*Options)) *world {
	w := &world{T: t, answers: map[string][][]string{}, servers: map[string]string{}}
	var err error
	w.authority, err = NewIdentity()
	require.NoError(t, err)
	opts := Options{Sandbox: "box", Resolver: w, Dial: w.connect, RootCAs: pool(t, w.authority), OnEvent: func(e Event) {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.events = append(w.events, e)
	}}
	for _, change := range adjust {
		change(&opts)
	}
	w.Gateway, err = New(policy, opts)
	require.NoError(t, err)
	w.hostAddresses = func() ([]netip.Addr, error) { return []netip.Addr{netip.MustParseAddr(ownAddress)}, nil }
	t.Cleanup(func() { assert.NoError(t, w.Close()) })
	return w
}

func (w *world) LookupNetIP(_ context.Context, _, host string) (addrs []netip.Addr, _ error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.lookups = append(w.lookups, host)
	answer := []string{publicAddress}
	if next := w.answers[host]; len(next) > 0 {
		answer, w.answers[host] = next[0], next[1:]
	}
	for _, text := range answer {
		addrs = append(addrs, netip.MustParseAddr(text))
	}
	return addrs, nil
}

func (w *world) connect(ctx context.Context, network, address string) (net.Conn, error) {
	w.mu.Lock()
	w.dialed = append(w.dialed, address)
	mock := w.servers[address]
	w.mu.Unlock()
	if strings.Contains(address, stalling) {
		<-ctx.Done()
	}
	if mock == "" {
		return nil, errors.New("connection refused")
	}
	return new(net.Dialer).DialContext(ctx, network, mock)
}

func (w *world) place(address string, mock net.Listener) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.servers[address] = mock.Addr().String()
}

// serve answers for every name, on ports 80 and 443.
func (w *world) serve(handler http.HandlerFunc, protocols ...string) {
	plain, secure := httptest.NewServer(handler), httptest.NewUnstartedServer(handler)
	secure.EnableHTTP2 = protocols == nil
	if protocols == nil {
		protocols = []string{"h2", "http/1.1"}
	}
	secure.Config.ErrorLog = discardLog
	secure.TLS = &tls.Config{NextProtos: protocols,
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			return w.authority.leaf(hello.ServerName)
		}}
	secure.StartTLS()
	w.place(publicAddress+":80", plain.Listener)
	w.place(publicAddress+":443", secure.Listener)
	w.Cleanup(func() {
		_ = w.Close() // first, or the mocks would wait for its connections
		plain.Close()
		secure.Close()
	})
}

// client is a guest's: it trusts the gateway beside the world's own authority.
func (w *world) client(http2 bool) *http.Client {
	transport := &http.Transport{
		DialContext: w.DialContext, TLSClientConfig: &tls.Config{RootCAs: pool(w.T, w.authority, w.Identity())},
		ForceAttemptHTTP2: http2, DisableCompression: true,
	}
	w.Cleanup(transport.CloseIdleConnections)
	return &http.Client{Transport: transport}
}

type answer struct {
	*http.Response
	text string
}

func (w *world) request(method, url string, body io.Reader, header ...string) *http.Request {
	req, err := http.NewRequestWithContext(w.Context(), method, url, body)
	require.NoError(w, err)
	for pair := range slices.Chunk(header, 2) {
		req.Header.Set(pair[0], pair[1])
		if pair[0] == "Host" {
			req.Host = pair[1]
		}
	}
	return req
}

func (w *world) send(client *http.Client, req *http.Request) answer {
	w.Helper()
	response, err := client.Do(req)
	require.NoError(w, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(w, err)
	return answer{response, string(text)}
}

func (w *world) get(url string, header ...string) answer {
	w.Helper()
	return w.send(w.client(true), w.request(http.MethodGet, url, nil, header...))
}

func (w *world) wasIntercepted(a answer) bool {
	return a.TLS.PeerCertificates[0].CheckSignatureFrom(w.Identity().root) == nil
}

func (w *world) seen(kind Kind) []Event {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.events), func(e Event) bool { return e.Kind != kind })
}

func (w *world) awaitDenial(reason Reason) {
	w.Helper()
	require.Eventually(w, func() bool {
		return slices.ContainsFunc(w.seen(Denied), func(e Event) bool { return e.Reason == reason })
	}, time.Minute, time.Millisecond)
}

func (w *world) requireDenied(a answer, reason Reason) {
	w.Helper()
	require.Equal(w, http.StatusForbidden, a.StatusCode, a.text)
	assert.Equal(w, string(reason), a.Header.Get("Sandbox-Egress-Denied"))
	assert.Contains(w, a.text, "egress to "+a.Request.URL.Hostname())
	denials := w.seen(Denied)
	require.NotEmpty(w, denials)
	assert.Equal(w, reason, denials[len(denials)-1].Reason)
}

func hello(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, "hello from "+r.Host) }

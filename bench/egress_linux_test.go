package bench

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/webtest"
)

// keyedGateway returns a client behind a gateway that injects a secret, and one that goes direct.
func keyedGateway(b *testing.B, handler http.HandlerFunc) (through, direct func(io.Reader)) {
	mock := webtest.Start(b, handler, "api.test")
	value := egress.Func(func(context.Context) (string, error) { return "dummy-real-value", nil })
	gateway, err := egress.New(egress.Policy{
		Allow: []string{"api.test"}, Routes: mock.Routes(), Secrets: []egress.Secret{{Name: "KEY", For: []string{"api.test"}, Source: value}},
	}, egress.Options{})
	require.NoError(b, err)
	b.Cleanup(func() { gateway.Close() })
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(append(gateway.Identity().Certificate(), mock.Authority...))

	client := func(dial func(context.Context, string, string) (net.Conn, error)) func(io.Reader) {
		transport := &http.Transport{DialContext: dial, TLSClientConfig: &tls.Config{RootCAs: roots}}
		b.Cleanup(transport.CloseIdleConnections)
		return func(body io.Reader) {
			req, err := http.NewRequestWithContext(b.Context(), http.MethodPost, "https://api.test", body)
			require.NoError(b, err)
			req.Header.Set("Authorization", gateway.Env()["KEY"])
			response, err := transport.RoundTrip(req)
			require.NoError(b, err)
			defer response.Body.Close()
			_, err = io.Copy(io.Discard, response.Body)
			require.NoError(b, err)
			require.Equal(b, http.StatusOK, response.StatusCode)
		}
	}
	return client(gateway.DialContext), client(func(ctx context.Context, network, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, network, mock.Address)
	})
}

// BenchmarkInterceptedRequest measures the gateway alone, on an open connection.
func BenchmarkInterceptedRequest(b *testing.B) {
	through, direct := keyedGateway(b, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "ok") })
	compare(b, func() { through(nil) }, func() { direct(nil) })
}

// BenchmarkInterceptedUpload is like BenchmarkStream, for 1 GB that is searched for secrets.
func BenchmarkInterceptedUpload(b *testing.B) {
	const size = 1_000_000_000
	var received memorySampler
	through, _ := keyedGateway(b, func(_ http.ResponseWriter, r *http.Request) {
		received = memorySampler{firstPart: size / 10}
		_, _ = io.Copy(&received, r.Body) // the count is checked
	})
	b.SetBytes(size)
	for b.Loop() {
		through(io.LimitReader(zeros{}, size))
		require.Equal(b, size, received.written)
	}
	received.report(b)
}

type zeros struct{}

func (zeros) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

// BenchmarkDownload has curl in a guest fetch 1 GB over a tunnelled TLS connection.
func BenchmarkDownload(b *testing.B) {
	const size = 1_000_000_000
	mock := webtest.Start(b, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.CopyN(w, zeros{}, size) // the count is checked
	}), "cdn.test")
	onEachEngine(b, func(b *testing.B, e engine) {
		e.spec.Image, e.spec.Egress = "host", egress.Policy{Allow: []string{"cdn.test"}, Routes: mock.Routes()}
		sb := e.create()
		require.NoError(b, sb.Files().Write(b.Context(), "/ca.pem", bytes.NewReader(mock.Authority), 0))
		b.SetBytes(size)
		for b.Loop() {
			var count strings.Builder
			e.exec(sb, sandbox.Cmd{Args: strings.Fields("curl -sS --http1.1 --cacert /ca.pem -o /dev/null -w %{size_download} https://cdn.test"), Stdout: &count})
			require.Equal(b, fmt.Sprint(size), count.String())
		}
	})
}

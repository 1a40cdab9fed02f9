package bench

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"net/http"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

const clients = 8

// concurrently shares so many calls among the clients.
func concurrently(b *testing.B, calls int, call func() error) benchSide {
	return always(func() {
		var group errgroup.Group
		for range clients {
			group.Go(func() (err error) {
				for n := 0; n < calls/clients && err == nil; n++ {
					err = call()
				}
				return err
			})
		}
		require.NoError(b, group.Wait())
	})
}

// startSource answers each connection with as many bytes as it asks for.
func startSource(b *testing.B) (address string) {
	listener := listen(b)
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			go func() {
				defer conn.Close()
				var size int64
				if binary.Read(conn, binary.BigEndian, &size) == nil {
					_, _ = io.CopyN(conn, zeros{}, size) // the client counts
				}
			}()
		}
	}()
	return listener.Addr().String()
}

func fetching(proxy, source string, size int) func() error {
	return func() error {
		conn, err := connect(proxy, source)
		if err != nil {
			return err
		}
		defer conn.Close()
		if err := binary.Write(conn, binary.BigEndian, int64(size)); err != nil {
			return err
		}
		if n, err := io.Copy(io.Discard, conn); n != int64(size) {
			return fmt.Errorf("%d bytes of %d came: %w", n, size, err)
		}
		return nil
	}
}

// tunnelTo starts a gateway whose last rule, of so many, leads to source.
func tunnelTo(b *testing.B, source string, rules int) (address string) {
	host := mockHost + ":" + portOf(source)
	policy := egress.Policy{Routes: []egress.Route{{Host: host, Address: source}}}
	for i := range rules - 1 {
		policy.Allow = append(policy.Allow, fmt.Sprintf("*.host%d.test", i))
	}
	policy.Allow = append(policy.Allow, host)
	_, address = startGateway(b, policy)
	return address
}

func BenchmarkTunnel(b *testing.B) {
	source := startSource(b)
	against := func(calls, size int) func(*testing.B) {
		return func(b *testing.B) {
			comparedWith("smokescreen").atMost(1).compare(b,
				concurrently(b, calls, fetching(tunnelTo(b, source, 1), source, size)),
				concurrently(b, calls, fetching(startSmokescreen(b, source), source, size)))
		}
	}
	b.Run("400-connections", against(sized(400, clients), 1))
	b.Run("512-MiB", against(clients, sized(64, 1)*mebibyte))
}

// startKeyedAPI answers only a request that has the real secret.
func startKeyedAPI(b *testing.B) *webtest.Server {
	return webtest.Start(b, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.Copy(io.Discard, r.Body); err != nil || r.Header.Get("Authorization") != dummySecret {
			w.WriteHeader(http.StatusUnauthorized)
		}
		fmt.Fprint(w, "ok")
	}), mockHost)
}

// requesting keeps its connections open, as an API's client does.
func requesting(
	b *testing.B, proxy string, mock *webtest.Server, authority []byte, placeholder string, size int,
) func() error {
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(authority)
	transport := &http.Transport{
		DialContext:     func(context.Context, string, string) (net.Conn, error) { return connect(proxy, mock.Address) },
		TLSClientConfig: &tls.Config{RootCAs: roots}, MaxIdleConnsPerHost: clients,
	}
	b.Cleanup(transport.CloseIdleConnections)
	return func() error {
		request, err := http.NewRequestWithContext(b.Context(), http.MethodPost,
			"https://"+mockHost+":"+portOf(mock.Address), io.LimitReader(zeros{}, int64(size)))
		if err != nil {
			return err
		}
		request.Header.Set("Authorization", placeholder)
		request.ContentLength = int64(size)
		response, err := transport.RoundTrip(request)
		if err != nil {
			return err
		}
		defer response.Body.Close()
		if text, err := io.ReadAll(response.Body); err != nil || response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s (%w)", response.Status, text, err)
		}
		return nil
	}
}

// intercepted is requesting, through a gateway that has so many secrets.
func intercepted(b *testing.B, mock *webtest.Server, secrets, size int) func() error {
	route := mock.Routes()[0]
	route.Host += ":" + portOf(mock.Address)
	policy := egress.Policy{Allow: []string{route.Host}, Routes: []egress.Route{route}}
	for i := range secrets {
		value := dummySecret
		if i > 0 {
			value = fmt.Sprint("dummy-other-value-", i)
		}
		source := egress.Func(func(context.Context) (string, error) { return value, nil })
		policy.Secrets = append(policy.Secrets, egress.Secret{Name: fmt.Sprint("KEY", i), For: policy.Allow, Source: source})
	}
	gateway, address := startGateway(b, policy)
	return requesting(b, address, mock, gateway.Identity().Certificate(), gateway.Env()["KEY0"], size)
}

func BenchmarkIntercept(b *testing.B) {
	b.Run("400-requests", func(b *testing.B) {
		const size = 256
		mock, calls := startKeyedAPI(b), sized(400, clients)
		address, authority := startMitmproxy(b, mock)
		comparedWith("mitmproxy").faster(10).compare(b,
			concurrently(b, calls, intercepted(b, mock, 1, size)),
			concurrently(b, calls, requesting(b, address, mock, authority, "placeholder", size)))
	})
}

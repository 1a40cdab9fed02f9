package bench

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/egress/awsbroker"
	"github.com/sandbox/sandbox/egress/pgbroker"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

// BenchmarkBrokeredQuery has a client with TLS ask a real PostgreSQL, through a broker and through a tunnel.
func BenchmarkBrokeredQuery(b *testing.B) {
	route := brokertest.Postgres(b, webtest.NewCertificate(b, mockHost)).Route
	route.Host = mockHost + ":5432"
	perQuery := func(brokers ...egress.Broker) func() float64 {
		_, proxy := startGateway(b, egress.Policy{Allow: []string{route.Host}, Routes: []egress.Route{route}, Brokers: brokers})
		config, err := pgconn.ParseConfig("sslmode=require user=app dbname=shop password=" + brokertest.Password + " host=" + mockHost)
		require.NoError(b, err)
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{mockHost}, nil }
		config.DialFunc = func(context.Context, string, string) (net.Conn, error) { return connect(proxy, route.Host) }
		conn, err := pgconn.ConnectConfig(b.Context(), config)
		require.NoError(b, err)
		queries := sized(2000, 1)
		asking := always(func() {
			for range queries {
				require.NoError(b, conn.Exec(context.Background(), "select 1").Close())
			}
		})
		return func() float64 { return asking.time() / float64(queries) }
	}
	login := pgbroker.Login{Host: mockHost, User: "app", Database: "shop"}
	broker := egress.Broker{Name: "PASSWORD", Source: brokertest.Fixed(brokertest.Password), Protocol: login}
	comparedWith("a tunnel").atMostMore(0.2).measure(b, "ms", perQuery(broker), perQuery())
}

// BenchmarkSignedUpload sends to a server that only discards, so that the gateway's work shows. The body is unsigned as a
// whole, as most SDKs send it over TLS, or signed chunk by chunk.
func BenchmarkSignedUpload(b *testing.B) {
	mock := webtest.Start(b, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, err := io.Copy(io.Discard, r.Body); err != nil {
			w.WriteHeader(http.StatusBadRequest)
		}
	}), mockHost)
	header := func(size int) string { return fmt.Sprintf("%x;chunk-signature=%064d\r\n", size, 0) }
	const chunk = 128 << 10
	body := strings.Repeat(header(chunk)+strings.Repeat("x", chunk)+"\r\n", sized(2048, 1)) + header(0) + "\r\n"
	uploading := func(hash string, brokers ...egress.Broker) benchSide {
		gateway, proxy := startGateway(b, egress.Policy{Allow: []string{mockHost}, Routes: mock.Routes(), InspectAll: true, Brokers: brokers})
		roots := x509.NewCertPool()
		roots.AppendCertsFromPEM(gateway.Identity().Certificate())
		transport := &http.Transport{
			DialContext:     func(context.Context, string, string) (net.Conn, error) { return connect(proxy, ":443") },
			TLSClientConfig: &tls.Config{RootCAs: roots},
		}
		key := aws.Credentials{AccessKeyID: gateway.Env()["AWS_ACCESS_KEY_ID"], SecretAccessKey: "any"}
		return always(func() {
			req, err := http.NewRequestWithContext(b.Context(), http.MethodPut, "https://"+mockHost+"/b/k", strings.NewReader(body))
			require.NoError(b, err)
			req.Header.Set("X-Amz-Content-Sha256", hash)
			require.NoError(b, v4.NewSigner().SignHTTP(b.Context(), key, req, hash, "s3", "us-east-1", time.Now()))
			response, err := transport.RoundTrip(req)
			require.NoError(b, err)
			defer response.Body.Close()
			require.Equal(b, http.StatusOK, response.StatusCode)
		})
	}
	broker := egress.Broker{Name: "AWS", Protocol: awsbroker.Account{Host: mockHost, Credentials: brokertest.Credentials}}
	for _, kind := range [][2]string{{"256-MiB", "UNSIGNED-PAYLOAD"}, {"signed-chunks", "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"}} {
		b.Run(kind[0], func(b *testing.B) {
			comparedWith("an inspected one").atMost(1/0.7).compare(b, uploading(kind[1], broker), uploading(kind[1]))
		})
	}
}

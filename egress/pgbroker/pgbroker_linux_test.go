package pgbroker

import (
	"bytes"
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/binary"
	"io"
	"net"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/sys/relay"
	"github.com/sandbox/sandbox/internal/testutil/brokertest"
	"github.com/sandbox/sandbox/internal/testutil/webtest"
)

func brokerOf(user, password string) egress.Broker {
	login := &Login{Host: "db.test", User: user, Database: "shop"}
	return egress.Broker{Name: "PGPASSWORD", Source: brokertest.Fixed(password), Protocol: login}
}

func TestARealServer(t *testing.T) {
	server := brokertest.Postgres(t, webtest.NewCertificate(t, "db.test"))
	policy := egress.Policy{
		Allow: []string{"db.test:5432"}, Routes: []egress.Route{server.Route},
		Brokers: []egress.Broker{brokerOf("plain", brokertest.Password), brokerOf("app", brokertest.Password)},
	}
	gateway, err := egress.New(policy, egress.Options{})
	require.NoError(t, err)
	defer gateway.Close()
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return gateway.DialContext(ctx, "tcp", "db.test:5432")
	}
	connect := func(settings string) (*pgconn.PgConn, error) {
		config, err := pgconn.ParseConfig("host=db.test user=app dbname=shop sslmode=disable " + settings)
		require.NoError(t, err)
		config.DialFunc = dial
		config.LookupFunc = func(context.Context, string) ([]string, error) { return []string{"192.0.2.1"}, nil }
		if config.TLSConfig != nil {
			config.TLSConfig.RootCAs = x509.NewCertPool()
			config.TLSConfig.RootCAs.AppendCertsFromPEM(gateway.Identity().Certificate())
		}
		return pgconn.ConnectConfig(t.Context(), config)
	}
	for _, settings := range []string{
		"", "password=any sslmode=verify-full", "sslmode=verify-full sslnegotiation=direct", "max_protocol_version=3.2", "USER=other",
	} {
		conn, err := connect(settings + " application_name=mine")
		require.NoError(t, err, settings)
		result := conn.ExecParams(t.Context(), "select user || current_setting('application_name')", nil, nil, nil, nil).Read()
		require.NoError(t, result.Err)
		assert.Equal(t, "appmine", string(result.Rows[0][0]))
		require.NoError(t, conn.Close(t.Context()))
	}
	for settings, want := range map[string]string{
		"user=other": "no broker is for", "dbname=postgres": "no broker is for", "replication=database": "every database",
		"user=plain": "require_auth",
	} {
		_, err := connect(settings)
		assert.ErrorContains(t, err, want, settings)
	}

	t.Run("a query is cancelled, also after a change of policy", func(t *testing.T) {
		conn, err := connect("")
		require.NoError(t, err)
		require.NoError(t, gateway.SetPolicy(policy))
		ended := make(chan error, 1)
		go func() { ended <- conn.Exec(t.Context(), "select pg_sleep(1000)").Close() }()
		require.Eventually(t, func() bool { return conn.CancelRequest(t.Context()) == nil && len(ended) > 0 }, time.Minute, 20*time.Millisecond)
		assert.ErrorContains(t, <-ended, "canceling statement")

		require.NoError(t, gateway.SetPolicy(egress.Policy{Allow: policy.Allow, Routes: policy.Routes, Brokers: policy.Brokers[:1]}))
		assert.Error(t, conn.Exec(t.Context(), "select pg_sleep(1000)").Close(), "a session ends with its broker")
	})

	policy.Brokers = []egress.Broker{brokerOf("app", "dummy-wrong-password")}
	require.NoError(t, gateway.SetPolicy(policy))
	_, err = connect("")
	assert.ErrorContains(t, err, "password authentication failed")
	policy.Routes[0].RootCAs = webtest.NewCertificate(t, "db.test").Roots
	require.NoError(t, gateway.SetPolicy(policy))
	_, err = connect("")
	assert.ErrorContains(t, err, "certificate signed by unknown authority")
}

func TestURLsAndCeilings(t *testing.T) {
	for _, text := range []string{
		"postgres://app:dummy-password@db.test/shop", "postgres://db.test/shop", "postgres://app@db.test", "postgres://app@db.test/shop?a",
	} {
		_, err := Parse(text)
		require.Error(t, err, text)
		assert.NotContains(t, err.Error(), "dummy")
	}
	policyOf := func(source egress.Env, text string) egress.Policy {
		login, err := Parse(text)
		require.NoError(t, err)
		return egress.Policy{Brokers: []egress.Broker{{Name: "P", Source: source, Protocol: login}}}
	}
	ceiling := policyOf("A", "postgres://app@db.test/shop")
	_, err := policyOf("A", "postgresql://app@DB.test:5432/shop").Under(ceiling)
	require.NoError(t, err)
	for _, over := range []egress.Policy{policyOf("B", "postgres://app@db.test/shop"), policyOf("A", "postgres://app@db.test/other")} {
		_, err := over.Under(ceiling)
		assert.ErrorContains(t, err, "broker P")
	}
}

func TestAParameterNeedsAName(t *testing.T) {
	parameters := "user\x00app\x00\x00value\x00database\x00shop\x00\x00"
	packet := binary.BigEndian.AppendUint32(nil, uint32(8+len(parameters)))
	packet = binary.BigEndian.AppendUint32(packet, pgproto3.ProtocolVersion30)
	_, err := readMessage(bytes.NewReader(append(packet, parameters...)))
	assert.ErrorIs(t, err, errNotPostgres)
}

func FuzzStartup(f *testing.F) {
	startup, _ := (&pgproto3.StartupMessage{ProtocolVersion: pgproto3.ProtocolVersion30, Parameters: map[string]string{"user": "a"}}).Encode(nil)
	gss, _ := (&pgproto3.GSSEncRequest{}).Encode(nil)
	f.Add(append(gss, startup...))
	f.Add([]byte("\x00\x00\x00\x10\x04\xd2\x16\x2e12345678"))
	f.Fuzz(func(t *testing.T, data []byte) {
		guest, gateway := relay.Pipe()
		defer guest.Close()
		defer gateway.Close()
		go func() { _, _ = io.Copy(io.Discard, guest) }()
		go func() {
			_, _ = guest.Write(data)
			_ = relay.CloseWrite(guest)
		}()
		switch _, message, err := readStartup(gateway, &tls.Config{}); message.(type) {
		case *pgproto3.StartupMessage, *pgproto3.CancelRequest:
		default:
			assert.Error(t, err)
		}
	})
}

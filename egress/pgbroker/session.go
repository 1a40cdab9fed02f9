package pgbroker

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/sys/relay"
)

const loginTimeout = time.Minute

// protocolOption starts the name of a parameter that asks for an extension of the protocol.
const protocolOption = "_pq_."

// serve handles one of the guest's connections.
func serve(ctx context.Context, c *egress.Conn) error {
	_ = c.SetDeadline(time.Now().Add(loginTimeout)) // without it, a silent guest holds one of its own connections
	guest, message, err := readStartup(c, c.ServerTLS())
	_ = c.SetDeadline(time.Time{})
	if errors.Is(err, io.EOF) { // it has only checked that the port is open
		return nil
	}
	if err != nil {
		return err
	}
	if request, ok := message.(*pgproto3.CancelRequest); ok {
		return cancelQuery(ctx, c, request)
	}
	startup := message.(*pgproto3.StartupMessage)
	user := startup.Parameters["user"]
	database := cmp.Or(startup.Parameters["database"], user)
	use := egress.Use{Op: "login", Target: user + "/" + database}
	broker, err := choose(c.Brokers(), user, database, startup.Parameters)
	if err != nil {
		return sendError(guest, c.Report(use, err))
	}
	use.Secrets = []string{broker.Name}
	done, err := c.Decide(ctx, use)
	if err != nil {
		return sendError(guest, err)
	}
	server, err := logIn(ctx, c, broker, startup.Parameters)
	done(err)
	if err != nil {
		return sendError(guest, c.Report(use, err))
	}
	defer server.Conn.Close()
	return passOn(ctx, c, guest, startup, server)
}

// choose returns the broker that allows a login.
func choose(brokers []egress.Broker, user, database string, parameters map[string]string) (egress.Broker, error) {
	if value, asks := parameters["replication"]; asks && !slices.Contains([]string{"false", "off", "no", "0"}, value) {
		return egress.Broker{}, egress.Refuse("replication would reach every database")
	}
	for _, b := range brokers {
		if l := loginOf(b); l.User == user && l.Database == database {
			return b, nil
		}
	}
	return egress.Broker{}, egress.Refuse("no broker is for the user %.64q and the database %.64q", user, database)
}

func loginOf(b egress.Broker) Login {
	if l, ok := b.Protocol.(*Login); ok {
		return *l
	}
	l, _ := b.Protocol.(Login) // any other matches no user
	return l
}

// settings override each of the host's PG* variables that could fail or weaken a login. logIn sets the rest.
const settings = "host=broker port=5432 user=broker password=unused " +
	"sslmode=disable sslrootcert='' sslcert='' sslkey='' " +
	"sslnegotiation=postgres target_session_attrs=any require_auth=scram-sha-256 channel_binding=prefer " +
	"min_protocol_version=3.0 max_protocol_version=3.0"

// logIn returns a session on the real server that is ready for a query.
func logIn(
	ctx context.Context, c *egress.Conn, broker egress.Broker, parameters map[string]string,
) (*pgconn.HijackedConn, error) {
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	config, err := pgconn.ParseConfig(settings)
	if err != nil {
		return nil, errors.New("the host's PG* variables are malformed")
	}
	if config.Password, err = broker.Value(ctx); err != nil {
		return nil, err
	}
	config.Host, config.User, config.Database = c.Host, loginOf(broker).User, loginOf(broker).Database
	config.TLSConfig, config.Fallbacks = c.ClientTLS(), nil
	config.LookupFunc = func(_ context.Context, host string) ([]string, error) { return []string{host}, nil }
	config.DialFunc = func(ctx context.Context, _, _ string) (net.Conn, error) { return c.Dial(ctx) }
	config.RuntimeParams = maps.Clone(parameters)
	maps.DeleteFunc(config.RuntimeParams, func(name, _ string) bool {
		name = strings.ToLower(name) // a pooler may not tell "USER" from "user"
		return slices.Contains([]string{"user", "database", "replication"}, name) || strings.HasPrefix(name, protocolOption)
	})
	conn, err := pgconn.ConnectConfig(ctx, config)
	if err != nil {
		return nil, err
	}
	if err := conn.SyncConn(ctx); err != nil {
		return nil, errors.Join(err, conn.Close(ctx))
	}
	return conn.Hijack()
}

// passOn tells the guest that it is logged in, and then relays the session's bytes.
func passOn(
	ctx context.Context, c *egress.Conn, guest net.Conn, startup *pgproto3.StartupMessage, server *pgconn.HijackedConn,
) error {
	out := pgproto3.NewBackend(guest, guest)
	var options []string
	for name := range startup.Parameters {
		if strings.HasPrefix(name, protocolOption) {
			options = append(options, name)
		}
	}
	if startup.ProtocolVersion != pgproto3.ProtocolVersion30 || len(options) > 0 {
		out.Send(&pgproto3.NegotiateProtocolVersion{
			NewestMinorProtocol: pgproto3.ProtocolVersion30, UnrecognizedOptions: options,
		})
	}
	out.Send(&pgproto3.AuthenticationOk{})
	for name, value := range server.ParameterStatuses {
		out.Send(&pgproto3.ParameterStatus{Name: name, Value: value})
	}
	key := &pgproto3.BackendKeyData{ProcessID: server.PID, SecretKey: make([]byte, 4)}
	_, _ = rand.Read(key.SecretKey) // it never fails
	defer allowCancel(ctx, c, key, server.SecretKey)()
	out.Send(key)
	out.Send(&pgproto3.ReadyForQuery{TxStatus: server.TxStatus})
	if err := out.Flush(); err != nil {
		return err
	}
	relay.Join(guest, server.Conn)
	return nil
}

// sendError shows the guest's client why there is no session, and returns cause.
func sendError(guest net.Conn, cause error) error {
	const invalidAuthorization, connectionFailure = "28000", "08006"
	response := &pgproto3.ErrorResponse{
		Severity: "FATAL", Code: connectionFailure, Message: fmt.Sprint("sandbox: ", cause),
	}
	if fromServer, ok := errors.AsType[*pgconn.PgError](cause); ok {
		response.Code, response.Message = fromServer.Code, fromServer.Message
	} else if errors.Is(cause, egress.ErrDenied) {
		response.Code = invalidAuthorization
	}
	out := pgproto3.NewBackend(guest, guest)
	out.Send(response)
	_ = out.Flush() // the guest may have gone
	return cause
}

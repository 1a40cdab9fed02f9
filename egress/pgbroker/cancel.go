package pgbroker

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"sync"

	"github.com/jackc/pgx/v5/pgproto3"

	"github.com/sandbox/sandbox/egress"
)

// A client cancels a query over a new connection, with a key that it got at login. A guest gets a key of the broker's
// own, and only such a key is passed on, so it cannot guess at the keys of the server's other clients.

// A guestKey is what a guest can cancel one session by.
type guestKey struct {
	gateway       *egress.Identity
	sandbox, host string
	port          int
	process       uint32
	secret        string
}

// serverKeys has the server's key for each guestKey whose session is open. It outlasts a change of policy, as sessions
// do.
var serverKeys sync.Map

func keyOf(ctx context.Context, c *egress.Conn, process uint32, secret []byte) guestKey {
	return guestKey{c.Identity(), egress.Caller(ctx), c.Host, c.Port, process, string(secret)}
}

// allowCancel lets the guest use its key in place of the server's, until forget is called.
func allowCancel(
	ctx context.Context, c *egress.Conn, given *pgproto3.BackendKeyData, serverKey []byte,
) (forget func()) {
	key := keyOf(ctx, c, given.ProcessID, given.SecretKey)
	serverKeys.Store(key, serverKey)
	return func() { serverKeys.Delete(key) }
}

// cancelQuery passes on a request to cancel, over verified TLS.
func cancelQuery(ctx context.Context, c *egress.Conn, request *pgproto3.CancelRequest) error {
	serverKey, isKnown := serverKeys.Load(keyOf(ctx, c, request.ProcessID, request.SecretKey))
	if !isKnown {
		return c.Report(egress.Use{Op: "cancel"}, egress.Refuse("the sandbox has no such session"))
	}
	ctx, cancel := context.WithTimeout(ctx, loginTimeout)
	defer cancel()
	conn, err := c.Dial(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	if err := send(conn, &pgproto3.SSLRequest{}); err != nil {
		return err
	}
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil || answer[0] != 'S' {
		return errors.New("the server refuses TLS")
	}
	secure := tls.Client(conn, c.ClientTLS())
	passed := &pgproto3.CancelRequest{ProcessID: request.ProcessID, SecretKey: serverKey.([]byte)}
	if err := send(secure, passed); err != nil {
		return err
	}
	_, _ = secure.Read(answer[:]) // the server answers by closing, and the guest waits for that
	return nil
}

func send(w io.Writer, message pgproto3.FrontendMessage) error {
	data, err := message.Encode(nil)
	if err == nil {
		_, err = w.Write(data)
	}
	return err
}

package pgbroker

import (
	"bufio"
	"bytes"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"io"
	"net"

	"github.com/jackc/pgx/v5/pgproto3"
)

const (
	// maxStartup is PostgreSQL's own bound on a client's first message.
	maxStartup   = 10_000
	tlsHandshake = 0x16
)

var errNotPostgres = errors.New("the client does not speak PostgreSQL's protocol")

// readStartup answers a client's requests for encryption, and returns its StartupMessage or CancelRequest, with the
// connection on which to go on.
func readStartup(conn net.Conn, config *tls.Config) (net.Conn, pgproto3.FrontendMessage, error) {
	config.NextProtos = []string{"postgresql"}
	buffered := bufferedConn{conn, bufio.NewReader(conn)}
	conn = buffered
	if first, _ := buffered.reader.Peek(1); bytes.Equal(first, []byte{tlsHandshake}) { // sslnegotiation=direct
		conn = tls.Server(conn, config)
	}
	for range 3 { // a client may ask for GSSAPI and then for TLS
		message, err := readMessage(conn)
		if err != nil {
			return conn, nil, err
		}
		switch message.(type) {
		case *pgproto3.GSSEncRequest:
			_, err = conn.Write([]byte("N"))
		case *pgproto3.SSLRequest:
			_, err = conn.Write([]byte("S"))
			conn = tls.Server(conn, config)
		default:
			return conn, message, nil
		}
		if err != nil {
			return conn, nil, err
		}
	}
	return conn, nil, errNotPostgres
}

// readMessage reads no byte past the message, since what follows is TLS's or the server's.
func readMessage(r io.Reader) (pgproto3.FrontendMessage, error) {
	var length [4]byte
	if _, err := io.ReadFull(r, length[:]); err != nil {
		return nil, err
	}
	size := binary.BigEndian.Uint32(length[:])
	if size < 8 || size > maxStartup {
		return nil, errNotPostgres
	}
	whole := io.MultiReader(bytes.NewReader(length[:]), io.LimitReader(r, int64(size)-4))
	message, err := pgproto3.NewBackend(whole, io.Discard).ReceiveStartupMessage()
	if err != nil {
		return nil, errNotPostgres
	}
	if startup, ok := message.(*pgproto3.StartupMessage); ok {
		// To a server, an empty name ends the parameters. It might then miss the database, and pick another.
		if _, isNameless := startup.Parameters[""]; isNameless {
			return nil, errNotPostgres
		}
	}
	return message, nil
}

type bufferedConn struct {
	net.Conn
	reader *bufio.Reader
}

func (c bufferedConn) Read(p []byte) (int, error) { return c.reader.Read(p) }

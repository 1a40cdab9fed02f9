package egress

import (
	"bufio"
	"bytes"
	"context"
	"crypto/tls"
	"errors"
	"io"
	"net"
	"regexp"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/sys/relay"
)

// firstBytesTimeout bounds the wait for a client that must speak first.
const firstBytesTimeout = 2 * time.Minute

// A protocol is what sniff takes a client to speak.
type protocol int

const (
	otherProtocol protocol = iota
	tlsProtocol
	httpProtocol
)

var (
	requestStart      = regexp.MustCompile(`^[\r\n]*[A-Za-z-]{1,24} (/|\*|(?i:https?):)|^CONNECT [\w.\[]`)
	maybeRequestStart = regexp.MustCompile(`^[\r\n]*([A-Z-]{0,24}|[A-Z-]{1,24} (?i:h|ht|htt|http|https)?)$`)
)

// sniff waits for just enough to tell what a client speaks.
func sniff(r *bufio.Reader) protocol {
	const handshakeRecord, enough = 0x16, 64
	for n := 1; ; n++ {
		start, err := r.Peek(max(n, min(r.Buffered(), enough)))
		n = len(start)
		switch {
		case n > 0 && start[0] == handshakeRecord:
			return tlsProtocol
		case requestStart.Match(start):
			return httpProtocol
		case err != nil, n >= enough, !maybeRequestStart.Match(start):
			return otherProtocol
		}
	}
}

// carry serves an admitted connection, as a proxy or a tunnel, according to the protocol that the guest speaks.
func (s *session) carry(accept func() (*peekConn, error)) error {
	if handler := s.activePolicy.connHandler(s.to); handler != nil {
		return s.handOver(handler, accept)
	}
	inspects := s.addTLS || s.activePolicy.inspects(s.to)
	if !inspects && !s.expectsWeb() {
		return s.carryOtherPort(accept)
	}
	client, err := accept()
	if err != nil {
		return err
	}
	// If the deadline cannot be set, a silent guest only holds one of its own connection slots.
	_ = client.SetReadDeadline(time.Now().Add(firstBytesTimeout))
	switch spoken := sniff(client.Reader); {
	case spoken == httpProtocol:
		return s.serveHTTP(client, s.addTLS, s.proxy)
	case spoken == tlsProtocol && inspects:
		return s.serveTLS(client, s.proxy)
	case spoken == tlsProtocol:
		return s.tunnelTLS(client)
	case client.Buffered() == 0:
		return nil // the guest sent nothing
	}
	return s.gateway.report(s.to, Event{}, deny(s.to, WrongProtocol))
}

// tunnelTLS checks the name in the guest's hello, and then relays the connection without decrypting it.
func (s *session) tunnelTLS(client *peekConn) error {
	client, _, err := s.checkHello(client)
	if err != nil {
		return err
	}
	upstream, err := s.dial()
	if err != nil {
		s.explain(client, err)
		return err
	}
	_ = client.SetReadDeadline(time.Time{})
	relay.Join(client, upstream)
	return nil
}

// dial opens an upstream connection that closes with the session, and reports a failure.
func (s *session) dial() (net.Conn, error) {
	conn, err := s.gateway.dial(s.lifetime, s.activePolicy.ruleSet, s.to)
	if err != nil {
		return nil, s.gateway.report(s.to, Event{}, err)
	}
	context.AfterFunc(s.lifetime, func() { conn.Close() })
	return conn, nil
}

// carryOtherPort serves a port that is not the web's. The server may speak first there, so it is dialed and
// relayed while the guest's protocol is still unknown.
func (s *session) carryOtherPort(accept func() (*peekConn, error)) error {
	upstream, err := s.dial()
	if err != nil {
		return err
	}
	client, err := accept()
	if err != nil {
		return err
	}
	greeted := make(chan int64, 1) // gets the number of bytes that the server sent
	var isHTTP atomic.Bool
	go func() {
		n, err := relay.Copy(client, upstream)
		if !isHTTP.Load() {
			relay.Finish(client, err)
		}
		greeted <- n
	}()
	checked, spoken, offersHTTP := client, sniff(client.Reader), false
	if spoken == tlsProtocol {
		if checked, offersHTTP, err = s.checkHello(client); err != nil {
			relay.Finish(upstream, err)
			<-greeted
			return err
		}
	}
	if spoken == httpProtocol || offersHTTP && s.activePolicy.route(s.to).Inspect {
		isHTTP.Store(true)
		upstream.Close() // each request's Host must be checked
		switch {
		case <-greeted > 0:
			return s.gateway.report(s.to, Event{}, deny(s.to, WrongProtocol))
		case offersHTTP:
			return s.serveTLS(checked, s.proxy)
		}
		return s.serveHTTP(client, false, s.proxy)
	}
	_, copyErr := relay.Copy(upstream, checked)
	relay.Finish(upstream, copyErr)
	<-greeted
	return nil
}

// errHelloRead stops the handshake that checkHello starts only to parse a hello.
var errHelloRead = errors.New("the hello has been read")

// checkHello requires a TLS client to name the host that it connected to, and
// returns the connection with the hello still to be read.
func (s *session) checkHello(client *peekConn) (_ *peekConn, offersHTTP bool, _ error) {
	var hello bytes.Buffer
	var name string
	_ = tls.Server(readOnlyConn{client, io.TeeReader(client, &hello)}, &tls.Config{
		GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
			name = info.ServerName
			offersHTTP = slices.Contains(info.SupportedProtos, "h2") || slices.Contains(info.SupportedProtos, "http/1.1")
			return nil, errHelloRead
		},
	}).HandshakeContext(s.lifetime) // a malformed hello leaves name empty
	if !s.isNamed(name) {
		return nil, false, s.gateway.report(s.to, Event{}, deny(s.to, NameMismatch))
	}
	return &peekConn{client.Conn, bufio.NewReader(io.MultiReader(&hello, client))}, offersHTTP, nil
}

// isNamed reports whether name is a spelling of the session's host.
func (s *session) isNamed(name string) bool {
	host, err := normalize(name)
	return err == nil && host == s.to.host
}

// A readOnlyConn reads from another reader, and sends nothing to the peer.
type readOnlyConn struct {
	net.Conn
	from io.Reader
}

func (c readOnlyConn) Read(p []byte) (int, error) { return c.from.Read(p) }
func (readOnlyConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }

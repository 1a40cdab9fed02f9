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
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/sys/relay"
)

// firstBytesTimeout is for a client that must speak first.
const firstBytesTimeout = 2 * time.Minute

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
		switch n = len(start); {
		case n > 0 && start[0] == handshakeRecord:
			return tlsProtocol
		case requestStart.Match(start):
			return httpProtocol
		case err != nil, n >= enough, !maybeRequestStart.Match(start):
			return otherProtocol
		}
	}
}

func (s *session) carry(accept func() (*peekConn, error)) error {
	inspects := s.addTLS || s.regime.inspects(s.to)
	if !inspects && !s.expectsWeb() {
		return s.carryAnything(accept)
	}
	guest, err := accept()
	if err != nil {
		return err
	}
	_ = guest.SetReadDeadline(time.Now().Add(firstBytesTimeout)) // without one, it only holds its own slot
	switch spoken := sniff(guest.Reader); {
	case spoken == httpProtocol:
		return s.serveHTTP(guest, s.addTLS, s.proxy)
	case spoken == tlsProtocol && inspects:
		return s.serveTLS(guest, s.proxy)
	case spoken == tlsProtocol:
		return s.tunnelTLS(guest)
	case guest.Buffered() == 0:
		return nil // it left without a word
	}
	return s.gateway.report(s.to, Event{}, deny(s.to, WrongProtocol))
}

func (s *session) tunnelTLS(guest *peekConn) error {
	guest, err := s.checkHello(guest)
	if err != nil {
		return err
	}
	upstream, err := s.dial()
	if err != nil {
		s.explain(guest, err)
		return err
	}
	_ = guest.SetReadDeadline(time.Time{})
	relay.Join(guest, upstream)
	return nil
}

func (s *session) dial() (net.Conn, error) {
	conn, err := s.gateway.dial(s.lifetime, s.regime.ruleSet, s.to)
	if err != nil {
		return nil, s.gateway.report(s.to, Event{}, err)
	}
	context.AfterFunc(s.lifetime, func() { conn.Close() })
	return conn, nil
}

// carryAnything is for a port on which the server may be the first to speak.
func (s *session) carryAnything(accept func() (*peekConn, error)) error {
	upstream, err := s.dial()
	if err != nil {
		return err
	}
	guest, err := accept()
	if err != nil {
		return err
	}
	greeted := make(chan int64, 1)
	var isHTTP atomic.Bool
	go func() {
		n, err := io.Copy(guest, upstream)
		if !isHTTP.Load() {
			relay.Finish(guest, err)
		}
		greeted <- n
	}()
	checked := guest
	switch sniff(guest.Reader) {
	case httpProtocol:
		isHTTP.Store(true)
		upstream.Close() // each request's Host must be checked
		if <-greeted > 0 {
			return s.gateway.report(s.to, Event{}, deny(s.to, WrongProtocol))
		}
		return s.serveHTTP(guest, false, s.proxy)
	case tlsProtocol:
		checked, err = s.checkHello(guest)
	}
	copyErr := err
	if err == nil {
		_, copyErr = io.Copy(upstream, checked)
	}
	relay.Finish(upstream, copyErr)
	<-greeted
	return err
}

var errSeen = errors.New("the hello has been read")

// checkHello requires a TLS client to name the host that it connected to, and
// returns the connection with the hello still to be read.
func (s *session) checkHello(guest *peekConn) (*peekConn, error) {
	var hello bytes.Buffer
	var name string
	_ = tls.Server(readOnlyConn{guest, io.TeeReader(guest, &hello)}, &tls.Config{
		GetConfigForClient: func(info *tls.ClientHelloInfo) (*tls.Config, error) {
			name = info.ServerName
			return nil, errSeen
		},
	}).HandshakeContext(s.lifetime) // if it is malformed, there is no name
	if !s.isNamed(name) {
		return nil, s.gateway.report(s.to, Event{}, deny(s.to, NameMismatch))
	}
	return &peekConn{guest.Conn, bufio.NewReader(io.MultiReader(&hello, guest))}, nil
}

func (s *session) isNamed(name string) bool {
	host, err := normalize(name)
	return err == nil && host == s.to.host
}

type readOnlyConn struct {
	net.Conn
	from io.Reader
}

func (c readOnlyConn) Read(p []byte) (int, error) { return c.from.Read(p) }
func (readOnlyConn) Write([]byte) (int, error)    { return 0, io.ErrClosedPipe }

package egress

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"strconv"
	"sync"
	"time"
)

const (
	maxHeaderBytes = 256 << 10
	maxStreams     = 100
	explainTimeout = 10 * time.Second
)

var discard = log.New(io.Discard, "", 0)

// A responder makes the handler for a connection that is, or is not, secure.
type responder func(secure bool) http.Handler

func (s *session) serveTLS(guest net.Conn, respond responder) error {
	secure := tls.Server(guest, &tls.Config{
		NextProtos: []string{"h2", "http/1.1"}, SessionTicketsDisabled: true,
		GetCertificate: func(hello *tls.ClientHelloInfo) (*tls.Certificate, error) {
			if !s.isNamed(hello.ServerName) {
				return nil, deny(s.to, NameMismatch)
			}
			return s.gateway.opts.Identity.leaf(s.to.host)
		},
	})
	if err := secure.HandshakeContext(s.lifetime); err != nil {
		if s.explaining.Load() {
			return err
		}
		return s.gateway.report(s.to, Event{}, err)
	}
	return s.serveHTTP(secure, true, respond)
}

func (s *session) serveHTTP(guest net.Conn, secure bool, respond responder) error {
	_ = guest.SetReadDeadline(time.Time{})
	serveConn(s.lifetime, guest, respond(secure))
	return nil
}

// serveConn speaks HTTP/1 or HTTP/2 on one connection, until it and its handlers are done.
func serveConn(ctx context.Context, conn net.Conn, handler http.Handler) {
	listener := &oneConn{conn: conn, done: make(chan struct{})}
	var handling sync.RWMutex
	server := &http.Server{
		Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			handling.RLock()
			defer handling.RUnlock()
			handler.ServeHTTP(w, r)
		}),
		BaseContext: func(net.Listener) context.Context { return ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				listener.Close()
			}
		},
		Protocols: new(http.Protocols), HTTP2: &http.HTTP2Config{MaxConcurrentStreams: maxStreams},
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: firstBytesTimeout, DisableGeneralOptionsHandler: true, ErrorLog: discard,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(listener) // it always ends with the listener
	handling.Lock()
	defer handling.Unlock()
}

// oneConn is a listener that yields one connection.
type oneConn struct {
	conn     net.Conn
	accepted bool
	done     chan struct{}
	closing  sync.Once
}

func (l *oneConn) Accept() (net.Conn, error) {
	if !l.accepted {
		l.accepted = true
		return l.conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *oneConn) Addr() net.Addr { return l.conn.LocalAddr() }

func (l *oneConn) Close() error {
	l.closing.Do(func() { close(l.done) })
	return nil
}

// explain answers a web client with an error, in place of the host.
func (s *session) explain(guest *peekConn, cause error) {
	s.explaining.Store(true)
	defer time.AfterFunc(explainTimeout, func() { guest.Close() }).Stop()
	respond := func(bool) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			s.writeError(w, cause)
		})
	}
	switch sniff(guest.Reader) {
	case tlsProtocol:
		_ = s.serveTLS(guest, respond) // the cause has been reported
	case httpProtocol:
		_ = s.serveHTTP(guest, false, respond)
	}
}

func (s *session) writeError(w http.ResponseWriter, err error) {
	if denial, ok := errors.AsType[*Denial](err); ok {
		w.Header().Set("Sandbox-Egress-Denied", string(denial.Reason))
		http.Error(w, "sandbox: "+denial.Error(), http.StatusForbidden)
		return
	}
	http.Error(w, "sandbox: egress to "+s.to.String()+" failed: "+err.Error(), http.StatusBadGateway)
}

// proxy passes each request through [session.exchange].
func (s *session) proxy(secure bool) http.Handler {
	scheme := "http"
	if secure {
		scheme = "https"
	}
	proxy := &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery, r.Out.URL.User = scheme, s.to.String(), r.In.URL.RawQuery, nil
		},
		Transport: roundTripper(s.exchange), FlushInterval: -1, BufferPool: buffers{}, ErrorLog: discard,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { s.writeError(w, err) },
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()      // HTTP/2 always is
		w.Header()["Content-Type"], w.Header()["Date"] = nil, nil // they are the host's to give
		proxy.ServeHTTP(promptWriter{w}, r)
	})
}

// A promptWriter flushes all but a gRPC status that comes in the header, which must end its stream.
type promptWriter struct{ http.ResponseWriter }

func (w promptWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w promptWriter) FlushError() error {
	if w.Header().Get("Grpc-Status") != "" {
		return nil
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

func (s *session) isAddressed(req *http.Request) bool {
	host, port, err := net.SplitHostPort(req.Host)
	if err != nil {
		return s.isNamed(req.Host)
	}
	return s.isNamed(host) && port == strconv.Itoa(s.to.port)
}

type roundTripper func(*http.Request) (*http.Response, error)

func (f roundTripper) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

const bufferSize = 32 << 10

var bufferPool = sync.Pool{New: func() any { return new([bufferSize]byte) }}

type buffers struct{}

func (buffers) Get() []byte  { return bufferPool.Get().(*[bufferSize]byte)[:] }
func (buffers) Put(b []byte) { bufferPool.Put((*[bufferSize]byte)(b)) }

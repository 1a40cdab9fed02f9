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

var discardLog = log.New(io.Discard, "", 0)

// A responder makes the handler for a connection that is, or is not, secure.
type responder func(secure bool) http.Handler

// serveTLS ends the guest's TLS with a certificate of the gateway's, and serves the HTTP inside.
func (s *session) serveTLS(client net.Conn, respond responder) error {
	secure := tls.Server(client, &tls.Config{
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

// serveHTTP serves the guest's requests until the connection ends.
func (s *session) serveHTTP(client net.Conn, secure bool, respond responder) error {
	_ = client.SetReadDeadline(time.Time{})
	serveConn(s.lifetime, client, respond(secure))
	return nil
}

// serveConn speaks HTTP/1 or HTTP/2 on one connection, and returns when the connection and its handlers are done.
func serveConn(ctx context.Context, conn net.Conn, handler http.Handler) {
	listener := &singleConnListener{conn: conn, done: make(chan struct{})}
	var handling sync.RWMutex // each running handler holds a read lock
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
		MaxHeaderBytes: maxHeaderBytes, ReadHeaderTimeout: firstBytesTimeout, DisableGeneralOptionsHandler: true,
		ErrorLog: discardLog,
	}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	_ = server.Serve(listener) // the only error is that the listener has closed
	// Taking the write lock waits for the handlers, such as that of a hijacked connection.
	handling.Lock()
	defer handling.Unlock()
}

// singleConnListener is a listener that yields one connection.
type singleConnListener struct {
	conn     net.Conn
	accepted bool
	done     chan struct{}
	closing  sync.Once
}

func (l *singleConnListener) Accept() (net.Conn, error) {
	if !l.accepted {
		l.accepted = true
		return l.conn, nil
	}
	<-l.done
	return nil, net.ErrClosed
}

func (l *singleConnListener) Addr() net.Addr { return l.conn.LocalAddr() }

func (l *singleConnListener) Close() error {
	l.closing.Do(func() { close(l.done) })
	return nil
}

// explain answers a web client with an HTTP error that gives the cause, in place of the server's response.
func (s *session) explain(client *peekConn, cause error) {
	s.explaining.Store(true)
	defer time.AfterFunc(explainTimeout, func() { client.Close() }).Stop()
	respond := func(bool) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Connection", "close")
			s.writeError(w, cause)
		})
	}
	switch sniff(client.Reader) {
	case tlsProtocol:
		_ = s.serveTLS(client, respond) // the cause has been reported
	case httpProtocol:
		_ = s.serveHTTP(client, false, respond)
	}
}

// writeError responds with 403 for a denial, and with 502 for any other error.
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
			out := r.Out.URL
			out.Scheme = scheme
			out.Host = s.to.String()
			out.RawQuery = r.In.URL.RawQuery
			out.User = nil
		},
		Transport: roundTripper(s.exchange), FlushInterval: -1, BufferPool: buffers{}, ErrorLog: discardLog,
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) { s.writeError(w, err) },
	}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex() // HTTP/2 is always full duplex
		// Nil values stop net/http from adding headers that the upstream server did not send.
		w.Header()["Content-Type"] = nil
		w.Header()["Date"] = nil
		proxy.ServeHTTP(flushingWriter{w}, r)
	})
}

// A flushingWriter flushes as asked, except when the header holds a gRPC status: such a header must be sent
// together with the end of its stream.
type flushingWriter struct{ http.ResponseWriter }

func (w flushingWriter) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w flushingWriter) FlushError() error {
	if w.Header().Get("Grpc-Status") != "" {
		return nil
	}
	return http.NewResponseController(w.ResponseWriter).Flush()
}

// isAddressed reports whether the Host header of req names the session's endpoint.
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

// buffers is the [httputil.BufferPool] over bufferPool.
type buffers struct{}

func (buffers) Get() []byte  { return bufferPool.Get().(*[bufferSize]byte)[:] }
func (buffers) Put(b []byte) { bufferPool.Put((*[bufferSize]byte)(b)) }

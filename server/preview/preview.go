// Package preview serves a sandbox's port over HTTP, and wakes the sandbox for that.
//
//	http.Handle("/", &preview.Handler{Wake: preview.Resume(m, "app", sandbox.Spec{}, nil), Port: 3000})
//
// Give the sandbox [sandbox.Memory] persistence and a [sandbox.Spec.IdleTimeout], and a preview that nobody looks at
// costs only disk. What the guest answers is the guest's own, so serve each preview under a host name of its own.
package preview

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"sync"
	"syscall"
	"time"

	"github.com/sandbox/sandbox"
)

// A Handler passes requests, WebSockets included, to a port in a sandbox. It checks nobody's right to make them.
type Handler struct {
	// Wake returns the running sandbox. It is called for each request, and again if that sandbox turns out to be ending.
	Wake func(context.Context) (sandbox.Sandbox, error)
	Port int
	// PortWait is how long a request waits for the port to open. The default is 30 seconds, and a negative one is none.
	PortWait time.Duration

	// Rewrite, if set, changes a request on its way to the guest.
	Rewrite func(*httputil.ProxyRequest)
	// OnError, if set, answers a request that has failed. The default is a status, which says nothing of the host.
	OnError func(http.ResponseWriter, *http.Request, error)
}

// maxWakes bounds the sandboxes that one request tries.
const maxWakes = 3

// ServeHTTP implements [http.Handler].
func (h *Handler) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	onError := h.OnError
	if onError == nil {
		onError = writeStatus
	}
	conn, release, err := h.connect(r.Context())
	if err != nil {
		onError(w, r, err)
		return
	}
	defer conn.Close()
	defer release()
	proxy := &httputil.ReverseProxy{
		Rewrite: h.rewrite,
		ModifyResponse: func(response *http.Response) error {
			release() // from here on only traffic is use, or a forgotten tab would keep the sandbox awake
			confineCookies(response.Header)
			return nil
		},
		Transport: &http.Transport{
			DialContext:       func(context.Context, string, string) (net.Conn, error) { return conn, nil },
			DisableKeepAlives: true, DisableCompression: true, MaxResponseHeaderBytes: 256 << 10,
		},
		FlushInterval: -1, ErrorHandler: onError, ErrorLog: log.New(io.Discard, "", 0),
	}
	proxy.ServeHTTP(w, r)
}

// connect returns a connection to the port, in a sandbox that stays awake until release is called.
func (h *Handler) connect(ctx context.Context) (conn net.Conn, release func(), _ error) {
	for wakes := 1; ; wakes++ {
		sb, err := h.Wake(ctx)
		if err != nil {
			return nil, nil, err
		}
		release = sync.OnceFunc(sb.KeepAwake())
		if conn, err = h.dial(ctx, sb); err == nil {
			return conn, release, nil
		}
		release()
		isEnding := errors.Is(err, sandbox.ErrDead) || errors.Is(err, sandbox.ErrClosed)
		if !isEnding || wakes == maxWakes {
			return nil, nil, err
		}
		select {
		case <-sb.Done(): // its save is complete, and it can be resumed
		case <-ctx.Done():
			return nil, nil, ctx.Err()
		}
	}
}

func (h *Handler) dial(ctx context.Context, sb sandbox.Sandbox) (net.Conn, error) {
	conn, err := sb.Dial(ctx, h.Port)
	if !errors.Is(err, syscall.ECONNREFUSED) || h.PortWait < 0 {
		return conn, err
	}
	waiting, cancel := context.WithTimeout(ctx, cmp.Or(h.PortWait, 30*time.Second))
	defer cancel()
	if waitErr := sb.WaitForPort(waiting, h.Port); waitErr != nil {
		return nil, fmt.Errorf("%w: %w", err, waitErr)
	}
	return sb.Dial(ctx, h.Port)
}

func (h *Handler) rewrite(r *httputil.ProxyRequest) {
	r.SetXForwarded()
	r.Out.URL.Scheme = "http"
	r.Out.URL.Host = "guest" // the connection is made already
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	r.Out.Host = r.In.Host
	if h.Rewrite != nil {
		h.Rewrite(r)
	}
}

func writeStatus(w http.ResponseWriter, _ *http.Request, err error) {
	status := http.StatusBadGateway
	switch {
	case errors.Is(err, sandbox.ErrNotFound):
		status = http.StatusNotFound
	case errors.Is(err, sandbox.ErrRefused):
		status = http.StatusForbidden
	case errors.Is(err, sandbox.ErrOverBudget), errors.Is(err, sandbox.ErrInUse), errors.Is(err, sandbox.ErrClosed):
		status = http.StatusServiceUnavailable
	}
	http.Error(w, http.StatusText(status), status)
}

var cookieDomain = regexp.MustCompile(`(?i);\s*domain\s*=[^;]*`)

// confineCookies keeps a guest's server from setting or clearing cookies for other host names.
func confineCookies(header http.Header) {
	header.Del("Clear-Site-Data")
	for i, cookie := range header["Set-Cookie"] {
		header["Set-Cookie"][i] = cookieDomain.ReplaceAllString(cookie, "")
	}
}

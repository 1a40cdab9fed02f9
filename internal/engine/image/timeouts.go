//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// idleTimeout is how long a connection to a registry may make no progress.
const idleTimeout = 30 * time.Second

var errStalled = fmt.Errorf("the registry took no more of an upload for %v; try later", idleTimeout)

// send makes one request, and gives up on a body that stops moving in either direction.
// The transport under it bounds the wait for a connection, and for the answer to begin.
func (t *transport) send(req *http.Request) (*http.Response, error) {
	ctx, abort := context.WithCancelCause(req.Context())
	out := req.WithContext(ctx)
	if req.Body != nil && req.Body != http.NoBody {
		body := watchUpload(req.Body, func() { abort(errStalled) })
		out.Body = body
		defer body.isAnswered.Store(true)
	}
	resp, err := t.next.RoundTrip(out)
	if err != nil {
		if errors.Is(context.Cause(ctx), errStalled) {
			err = errStalled
		}
		abort(nil)
		return nil, err
	}
	resp.Body = &download{resp.Body, req.Context(), func() { abort(nil) }}
	return resp, nil
}

// An upload is the body of a request. It times only the gaps between reads, which are the network's doing. A slow read
// is this machine's.
type upload struct {
	io.ReadCloser
	// sending aborts the request if the next read does not come in time.
	sending *time.Timer
	// isClosed and isAnswered may be set in either order, and the last bytes are sent after the body is closed.
	isClosed, isAnswered atomic.Bool
}

// watchUpload wraps the body of a request, and calls abort if the network stops taking it.
func watchUpload(body io.ReadCloser, abort func()) *upload {
	u := &upload{ReadCloser: body}
	u.sending = time.AfterFunc(idleTimeout, func() {
		if !u.isClosed.Load() || !u.isAnswered.Load() {
			abort()
		}
	})
	u.sending.Stop()
	return u
}

func (u *upload) Read(p []byte) (int, error) {
	u.sending.Stop()
	n, err := u.ReadCloser.Read(p)
	if err == nil {
		u.sending.Reset(idleTimeout)
	} else {
		u.sending.Reset(2 * idleTimeout) // so that a late answer is reported as that
	}
	return n, err
}

func (u *upload) Close() error {
	u.isClosed.Store(true)
	return u.ReadCloser.Close()
}

// limitUnsentBytes keeps the kernel's queue of unsent data short, so that an upload's progress shows. With megabytes
// queued, a slow upload would look stalled.
func limitUnsentBytes(_, _ string, conn syscall.RawConn) error {
	return conn.Control(func(fd uintptr) {
		_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 128<<10) // fast uploads work without it
	})
}

// A download is the body of a response. It reports a timeout, and any broken connection, as a bare
// [io.ErrUnexpectedEOF], since containerd asks for the rest only after that error.
type download struct {
	io.ReadCloser
	caller context.Context
	abort  func()
}

func (d *download) Read(p []byte) (int, error) {
	timer := time.AfterFunc(idleTimeout, d.abort)
	defer timer.Stop()
	n, err := d.ReadCloser.Read(p)
	if err != nil && !errors.Is(err, io.EOF) && d.caller.Err() == nil {
		err = io.ErrUnexpectedEOF
	}
	return n, err
}

func (d *download) Close() error {
	defer d.abort()
	return d.ReadCloser.Close()
}

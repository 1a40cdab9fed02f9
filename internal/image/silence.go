//go:build linux

package image

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"sync/atomic"
	"time"
)

const maxSilence = 30 * time.Second

var errStalled = fmt.Errorf("it took no more of an upload for %v; try later", maxSilence)

// send makes one request, and gives up on a body that stops moving in either direction.
// The transport under it bounds the wait for a connection, and for the answer to begin.
func (t *transport) send(req *http.Request) (*http.Response, error) {
	ctx, abort := context.WithCancelCause(req.Context())
	out := req.WithContext(ctx)
	if req.Body != nil && req.Body != http.NoBody {
		defer watchUpload(out, func() { abort(errStalled) })()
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

// watchUpload calls abort if a part of req's body is still being sent after [maxSilence].
func watchUpload(req *http.Request, abort func()) (stop func()) {
	var isOver atomic.Bool
	sending := time.AfterFunc(maxSilence, func() {
		if !isOver.Load() {
			abort()
		}
	})
	sending.Stop()
	req.Body = upload{req.Body, sending}
	if reopen := req.GetBody; reopen != nil { // HTTP/2 may start again on another connection
		req.GetBody = func() (io.ReadCloser, error) {
			sending.Stop()
			body, err := reopen()
			return upload{body, sending}, err
		}
	}
	return func() {
		isOver.Store(true)
		sending.Stop()
	}
}

// An upload times the gaps between reads, which are the network's. A slow read is this machine's.
type upload struct {
	io.ReadCloser
	sending *time.Timer
}

func (u upload) Read(p []byte) (int, error) {
	u.sending.Stop()
	defer u.sending.Reset(maxSilence)
	return u.ReadCloser.Read(p)
}

// A download reports silence, and any broken connection, as a bare
// [io.ErrUnexpectedEOF]. After only that does containerd ask for the rest.
type download struct {
	io.ReadCloser
	caller context.Context
	abort  func()
}

func (d *download) Read(p []byte) (int, error) {
	defer time.AfterFunc(maxSilence, d.abort).Stop()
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

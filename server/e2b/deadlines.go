package e2b

import (
	"errors"
	"io"
	"net/http"
	"os"
	"path"
	"slices"
	"sync"
	"time"
)

// stallTimeout is how long a client may stall, in reading an answer or in sending a body. Tests shorten it.
var stallTimeout = time.Minute

// A deadlineWriter is a response writer that sets deadlines on the client's connection, so that a client
// cannot make a handler wait for ever.
type deadlineWriter struct {
	http.ResponseWriter
	control *http.ResponseController

	// mu guards isDetached, and is held while a deadline is set.
	mu sync.Mutex
	// isDetached stops deadlines from being set. HTTP/2's writer panics if one is set after its handler has returned.
	isDetached bool
}

// deadlineWriterKey finds a request's deadlineWriter in its context.
type deadlineWriterKey struct{}

// newDeadlineWriter allows the client a single short request, until admit is called.
func newDeadlineWriter(w http.ResponseWriter) *deadlineWriter {
	c := &deadlineWriter{ResponseWriter: w, control: http.NewResponseController(w)}
	c.Header().Set("Connection", "close")
	c.setDeadline(c.control.SetReadDeadline, time.Now().Add(stallTimeout))
	return c
}

// admit lifts the limits on a client that has been authorized. The client may then keep its connection, and
// may take as long as it likes over the body, provided that it never stalls.
func admit(r *http.Request) {
	c := r.Context().Value(deadlineWriterKey{}).(*deadlineWriter)
	c.Header().Del("Connection")
	mayWaitForPerson := r.Pattern == processRoute && path.Base(r.URL.Path) == "StreamInput"
	if r.ContentLength == 0 || mayWaitForPerson {
		c.setDeadline(c.control.SetReadDeadline, time.Time{})
		return
	}
	body := &deadlineBody{ReadCloser: r.Body, writer: c, isHTTP1: r.ProtoMajor == 1}
	body.setIdleDeadline()
	r.Body = body
}

// A deadlineBody is a request body that fails if its client stalls.
type deadlineBody struct {
	io.ReadCloser
	writer  *deadlineWriter
	isHTTP1 bool
	// err is the error that ended the body, which every later Read returns.
	err error
}

var errStalled = statusError(http.StatusRequestTimeout, "nothing of the body has come for a minute")

func (b *deadlineBody) Read(p []byte) (int, error) {
	if b.err != nil {
		return 0, b.err
	}
	b.writer.setDeadline(b.writer.control.SetReadDeadline, time.Now().Add(stallTimeout))
	n, err := b.ReadCloser.Read(p)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		b.err = asProcedureError(errStalled) // routes that are not procedures unwrap it
		return n, b.err
	}
	b.err = err
	b.setIdleDeadline()
	return n, err
}

// setIdleDeadline sets the deadline for the time between reads, which is not the client's fault. HTTP/2 gets
// none. HTTP/1 keeps a deadline, since there it fails only a read, and since net/http itself reads whatever a
// handler has left of a body.
func (b *deadlineBody) setIdleDeadline() {
	var deadline time.Time
	if b.isHTTP1 && b.err == nil {
		deadline = time.Now().Add(stallTimeout)
	}
	b.writer.setDeadline(b.writer.control.SetReadDeadline, deadline)
}

// setDeadline calls set, which is a method of c.control, unless c has been detached.
func (c *deadlineWriter) setDeadline(set func(time.Time) error, at time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isDetached {
		_ = set(at) // not every writer supports deadlines
	}
}

// interrupt ends a read or a write that waits for the client, and all later ones.
func (c *deadlineWriter) interrupt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isDetached {
		_ = c.control.SetReadDeadline(time.Now())
		_ = c.control.SetWriteDeadline(time.Now())
	}
	c.isDetached = true
}

// detach stops c from setting deadlines. It must be called before the handler returns.
func (c *deadlineWriter) detach() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isDetached = true
}

// withWriteDeadline gives write stallTimeout. There is no deadline between writes, since a stream may be
// silent for as long as it likes.
func (c *deadlineWriter) withWriteDeadline(write func()) {
	c.setDeadline(c.control.SetWriteDeadline, time.Now().Add(stallTimeout))
	write()
	c.setDeadline(c.control.SetWriteDeadline, time.Time{})
}

// Write writes in pieces, each with its own deadline, so that a slow reader of a long answer is not cut off.
func (c *deadlineWriter) Write(data []byte) (written int, err error) {
	for piece := range slices.Chunk(data, mebibyte) {
		var n int
		c.withWriteDeadline(func() { n, err = c.ResponseWriter.Write(piece) })
		written += n
		if err != nil {
			break
		}
	}
	return written, err
}

func (c *deadlineWriter) Flush() {
	c.withWriteDeadline(func() { _ = c.control.Flush() }) // the request's context ends with the client
}

func (c *deadlineWriter) Unwrap() http.ResponseWriter { return c.ResponseWriter }

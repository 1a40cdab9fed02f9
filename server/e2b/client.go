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

// patience is how long a client may stall: in reading an answer, or in sending a body.
var patience = time.Minute

// A client is a response's writer that cannot be made to wait for ever.
type client struct {
	http.ResponseWriter
	control *http.ResponseController

	mu sync.Mutex
	// isLetGo stops deadlines from being set. After its handler has returned, HTTP/2's writer panics at that.
	isLetGo bool
}

type clientKey struct{}

// newClient treats the client as a stranger, who gets one short request, until admit is called.
func newClient(w http.ResponseWriter) *client {
	c := &client{ResponseWriter: w, control: http.NewResponseController(w)}
	c.Header().Set("Connection", "close")
	c.setDeadline(c.control.SetReadDeadline, time.Now().Add(patience))
	return c
}

// admit lets a client take as long as it likes over its body, if it never stalls.
func admit(r *http.Request) {
	c := r.Context().Value(clientKey{}).(*client)
	c.Header().Del("Connection")
	if r.ContentLength == 0 || r.Pattern == processRoute && path.Base(r.URL.Path) == "StreamInput" { // which may wait for a person
		c.setDeadline(c.control.SetReadDeadline, time.Time{})
		return
	}
	body := &steadyBody{ReadCloser: r.Body, client: c, isHTTP1: r.ProtoMajor == 1}
	body.rest()
	r.Body = body
}

// A steadyBody fails if its client stalls.
type steadyBody struct {
	io.ReadCloser
	client  *client
	isHTTP1 bool
	// err is what ended it.
	err error
}

var errStalled = refusal(http.StatusRequestTimeout, "nothing of the body has come for a minute")

func (b *steadyBody) Read(p []byte) (n int, _ error) {
	if b.err != nil {
		return 0, b.err
	}
	b.client.setDeadline(b.client.control.SetReadDeadline, time.Now().Add(patience))
	if n, b.err = b.ReadCloser.Read(p); errors.Is(b.err, os.ErrDeadlineExceeded) {
		b.err = asProcedureError(errStalled) // which the other routes unwrap
	} else {
		b.rest()
	}
	return n, b.err
}

// rest is for the time between reads, which is not the client's. HTTP/1 keeps a deadline, since it
// fails only a read, and net/http itself reads what a handler has left of a body.
func (b *steadyBody) rest() {
	var deadline time.Time
	if b.isHTTP1 && b.err == nil {
		deadline = time.Now().Add(patience)
	}
	b.client.setDeadline(b.client.control.SetReadDeadline, deadline)
}

func (c *client) setDeadline(set func(time.Time) error, at time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isLetGo {
		_ = set(at) // not every writer has them
	}
}

// interrupt ends a read or a write that waits for the client, and all later ones.
func (c *client) interrupt() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.isLetGo {
		_, _ = c.control.SetReadDeadline(time.Now()), c.control.SetWriteDeadline(time.Now())
	}
	c.isLetGo = true
}

func (c *client) letGo() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.isLetGo = true
}

// inTime has no deadline between writes, since a stream may be silent for as long as it likes.
func (c *client) inTime(write func()) {
	c.setDeadline(c.control.SetWriteDeadline, time.Now().Add(patience))
	write()
	c.setDeadline(c.control.SetWriteDeadline, time.Time{})
}

func (c *client) Write(data []byte) (written int, err error) {
	for piece := range slices.Chunk(data, mebibyte) {
		var n int
		c.inTime(func() { n, err = c.ResponseWriter.Write(piece) })
		if written += n; err != nil {
			break
		}
	}
	return written, err
}

func (c *client) Flush() {
	c.inTime(func() { _ = c.control.Flush() }) // the request's context ends with the client
}

func (c *client) Unwrap() http.ResponseWriter { return c.ResponseWriter }

package e2b

import (
	"context"
	"net/http"
	"slices"
	"sync"
	"time"
)

// patience is how long a client may stall: in reading an answer, or in sending a request that has no credential.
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

func admit(ctx context.Context) {
	c := ctx.Value(clientKey{}).(*client)
	c.Header().Del("Connection")
	c.setDeadline(c.control.SetReadDeadline, time.Time{})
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

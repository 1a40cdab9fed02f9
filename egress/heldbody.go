package egress

import (
	"errors"
	"io"
	"net/http"
	"sync"
)

const (
	// maxModelRequest is the largest body that the APIs accept.
	maxModelRequest = 32 << 20
	maxHeldBytes    = 2 * (maxModelRequest + 1)
)

// hold reads the body into memory, up to one byte past maxModelRequest. It refuses rather than waits when the
// gateway holds too much, since over HTTP/2 an unread body can stall the bodies that are being read.
func (c *modelCall) hold(req *http.Request, g *Gateway, to endpoint) (body []byte, err error) {
	var held int64
	c.dropRequest = sync.OnceFunc(func() { g.heldBytes.Add(-held) })
	wanted := min(max(req.ContentLength+1, bufferSize), maxModelRequest+1)
	for err == nil && len(body) <= maxModelRequest {
		if len(body) == cap(body) {
			total := g.heldBytes.Add(wanted - held)
			held = wanted
			if total > maxHeldBytes {
				err = deny(to, TooManyModelCalls)
				break
			}
			body = append(make([]byte, 0, wanted), body...)
			wanted = min(2*wanted, maxModelRequest+1)
		}
		var n int
		n, err = req.Body.Read(body[len(body):cap(body)])
		body = body[:len(body)+n]
	}
	c.size = max(int64(len(body)), req.ContentLength)
	if err != nil && !errors.Is(err, io.EOF) {
		c.dropRequest()
		return nil, err
	}
	return body, nil
}

// A heldBody reads start and then rest. It frees start and calls release as soon as start has been read.
type heldBody struct {
	start   []byte
	rest    io.Reader
	release func()
}

func (b *heldBody) Read(p []byte) (int, error) {
	if b.start == nil {
		return b.rest.Read(p)
	}
	n := copy(p, b.start)
	b.start = b.start[n:]
	if len(b.start) == 0 {
		b.start = nil
		b.release()
	}
	return n, nil
}

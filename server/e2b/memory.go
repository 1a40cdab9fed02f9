package e2b

import (
	"io"
	"net/http"
)

const (
	// maxHeld bounds what the server has in memory for one tenant's requests in progress.
	maxHeld = 256 * mebibyte
	// maxKeptResults is as much of a cell's as package interpreter keeps.
	maxKeptResults = 48 * mebibyte
)

var errCrowded = &apiError{
	Code: http.StatusTooManyRequests, isBrief: true,
	Message: "the key's requests in progress have 256 MiB of bodies and results; wait for some to end",
}

// A hold is one request's share of its tenant's memory. It never waits, since two that did could wait for each other.
type hold struct {
	tenant *tenant
	// most is all that the request can have at once, however much passes through it.
	most, size int
}

func (h *hold) add(size int) error {
	size = min(size, h.most-h.size)
	if !h.tenant.memory.TryAcquire(int64(size)) {
		return errCrowded
	}
	h.size += size
	return nil
}

func (h *hold) release() { h.tenant.memory.Release(int64(h.size)) }

// A heldBody is counted as it is read, since a client need not give its length.
type heldBody struct {
	io.ReadCloser
	hold
	// isCompressed counts it as the most that it may become.
	isCompressed bool
}

func (t *tenant) holdBody(r *http.Request) (release func()) {
	body := &heldBody{ReadCloser: r.Body, hold: hold{tenant: t, most: maxBody}}
	for _, name := range []string{"Content-Encoding", "Connect-Content-Encoding", "Grpc-Encoding"} {
		body.isCompressed = body.isCompressed || r.Header.Get(name) == "gzip"
	}
	r.Body = body
	return body.release
}

func (b *heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	size := n
	if b.isCompressed {
		size = b.most
	}
	if err := b.add(size); err != nil {
		return 0, asProcedureError(err) // which the other routes unwrap
	}
	return n, err
}

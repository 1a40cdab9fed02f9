package e2b

import (
	"io"
	"net/http"
)

const (
	// maxTenantMemory bounds what the server has in memory for one tenant's requests in progress.
	maxTenantMemory = 256 * mebibyte
	// maxKeptResults is the most of one cell's results that package interpreter keeps.
	maxKeptResults = 48 * mebibyte
)

var errTenantMemory = &apiError{
	Code: http.StatusTooManyRequests, isTemporary: true,
	Message: "the key's requests in progress have 256 MiB of bodies and results; wait for some to end",
}

// A memoryShare is one request's share of its tenant's memory. It never waits for memory, since two requests
// that did could wait for each other.
type memoryShare struct {
	tenant *tenant
	// most is all that the request can have in memory at once, however much passes through it.
	most int
	// size is what has been taken from the tenant so far.
	size int
}

// add takes size more bytes from the tenant, or fails at once with errTenantMemory.
func (h *memoryShare) add(size int) error {
	size = min(size, h.most-h.size)
	if !h.tenant.memory.TryAcquire(int64(size)) {
		return errTenantMemory
	}
	h.size += size
	return nil
}

// release gives the whole share back.
func (h *memoryShare) release() { h.tenant.memory.Release(int64(h.size)) }

// A countedBody is a request body that is counted as it is read, since a client need not give its length.
type countedBody struct {
	io.ReadCloser
	memoryShare
	// isCompressed makes the body count as the most that it may expand to.
	isCompressed bool
}

// countBody makes r's body count against the tenant's memory, until release is called.
func (t *tenant) countBody(r *http.Request) (release func()) {
	body := &countedBody{ReadCloser: r.Body, memoryShare: memoryShare{tenant: t, most: maxBody}}
	for _, name := range []string{"Content-Encoding", "Connect-Content-Encoding", "Grpc-Encoding"} {
		body.isCompressed = body.isCompressed || r.Header.Get(name) == "gzip"
	}
	r.Body = body
	return body.release
}

func (b *countedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	size := n
	if b.isCompressed {
		size = b.most
	}
	if err := b.add(size); err != nil {
		return 0, asProcedureError(err) // routes that are not procedures unwrap it
	}
	return n, err
}

package catalog

import (
	"io"

	"github.com/sandbox/sandbox/internal/store/tree"
)

// An aheadReader has aheadBuffers buffers of aheadSize bytes each.
const (
	aheadBuffers = 4
	aheadSize    = 512 << 10
)

// An aheadReader reads its source in a goroutine of its own, so that the source and the consumer work in parallel.
type aheadReader struct {
	// filled carries buffers from the goroutine to Read, and free carries them back.
	filled, free chan []byte
	closing      chan struct{}
	err          error // set before filled is closed
	// current is the buffer that Read is using, and rest is its unread part.
	current, rest []byte
}

// readAhead starts to read source. The caller must close the result.
func readAhead(source io.Reader) *aheadReader {
	r := &aheadReader{
		filled:  make(chan []byte, aheadBuffers),
		free:    make(chan []byte, aheadBuffers),
		closing: make(chan struct{}),
	}
	for range aheadBuffers {
		r.free <- make([]byte, aheadSize)
	}
	go func() {
		defer close(r.filled)
		for r.err == nil {
			select {
			case <-r.closing:
				r.err = io.ErrClosedPipe
			case buf := <-r.free:
				var n int
				n, r.err = tree.Fill(source, buf)
				r.filled <- buf[:n]
			}
		}
	}()
	return r
}

func (r *aheadReader) Read(p []byte) (int, error) {
	for len(r.rest) == 0 {
		if r.current != nil {
			r.free <- r.current[:aheadSize]
		}
		var more bool
		if r.current, more = <-r.filled; !more {
			return 0, r.err
		}
		r.rest = r.current
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// Close stops the goroutine, and returns once the source is no longer being read.
func (r *aheadReader) Close() {
	close(r.closing)
	for range r.filled { //nolint:revive // it is only drained
	}
}

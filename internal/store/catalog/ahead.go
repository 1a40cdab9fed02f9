package catalog

import (
	"io"

	"github.com/sandbox/sandbox/internal/store/tree"
)

const aheadBuffers, aheadSize = 4, 512 << 10

// An aheadReader reads its source in a goroutine of its own, until it is closed.
type aheadReader struct {
	filled, free chan []byte
	closing      chan struct{}
	err          error // set before filled is closed
	whole, rest  []byte
}

func readAhead(source io.Reader) *aheadReader {
	r := &aheadReader{filled: make(chan []byte, aheadBuffers), free: make(chan []byte, aheadBuffers), closing: make(chan struct{})}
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
		if r.whole != nil {
			r.free <- r.whole[:aheadSize]
		}
		var more bool
		if r.whole, more = <-r.filled; !more {
			return 0, r.err
		}
		r.rest = r.whole
	}
	n := copy(p, r.rest)
	r.rest = r.rest[n:]
	return n, nil
}

// Close returns once the source is no longer in use.
func (r *aheadReader) Close() {
	close(r.closing)
	for range r.filled { //nolint:revive // it is only drained
	}
}

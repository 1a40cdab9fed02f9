package main

import (
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/sys/stall"
)

// outputGrace is how long a stream's reader may hold the program up once the program has to end.
const outputGrace = 2 * time.Second

// outputChunk is the most that an outputStream writes at once, so that a slow reader of a long text does not
// seem to have stalled.
const outputChunk = 32 << 10

// standardOutput and standardError are used wherever a stalled reader must not keep a sandbox from ending.
var standardOutput, standardError = newOutputStream(os.Stdout), newOutputStream(os.Stderr)

// An outputStream is a standard stream whose reader the program can give up on.
type outputStream struct {
	file *os.File
	// mu is held during a Write, so that the chunks of two writes do not mix. It guards to, which is at first file.
	mu    sync.Mutex
	to    io.Writer
	guard *stall.Guard
	// timeout, if not zero, is the time.Duration that one Write may take before the reader is given up on.
	timeout atomic.Int64
}

func newOutputStream(file *os.File) *outputStream {
	return &outputStream{file: file, to: file, guard: stall.NewGuard(outputGrace)}
}

func (o *outputStream) Write(data []byte) (written int, _ error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if timeout := time.Duration(o.timeout.Load()); timeout > 0 {
		timer := time.AfterFunc(timeout, o.guard.LimitAll)
		defer timer.Stop()
	}
	for chunk := range slices.Chunk(data, outputChunk) {
		if err := o.guard.Write(o.to, chunk); err != nil {
			return written, err
		}
		written += len(chunk)
	}
	return written, nil
}

// redirect has later writes go elsewhere.
func (o *outputStream) redirect(to io.Writer) {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.to = to
}

// giveUpOnStalledReaders makes a write fail if it takes more than [stall.MaxWrite].
func giveUpOnStalledReaders() {
	standardOutput.guard.LimitEach()
	standardError.guard.LimitEach()
}

// giveUpOnSlowReaders makes writes fail once they have taken outputGrace in all.
func giveUpOnSlowReaders() {
	standardOutput.guard.LimitAll()
	standardError.guard.LimitAll()
}

package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/sys/stall"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// outputGrace is how long a stream's reader may hold the program up once that has to end.
const outputGrace = 2 * time.Second

// outputChunk is the most that an outlet writes at once, so that a slow reader of a long text does not seem stalled.
const outputChunk = 32 << 10

// These stand for the standard streams wherever a reader that has stalled must not keep a sandbox from ending.
var standardOutput, standardError = newOutlet(os.Stdout), newOutlet(os.Stderr)

// An outlet is an output stream whose reader can be given up on.
type outlet struct {
	file  *os.File
	mu    sync.Mutex
	guard *stall.Guard
	// timeout, if not zero, is the time.Duration after which any one write has its reader given up on.
	timeout atomic.Int64
}

func newOutlet(file *os.File) *outlet { return &outlet{file: file, guard: stall.NewGuard(outputGrace)} }

func (o *outlet) Write(data []byte) (written int, _ error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if timeout := time.Duration(o.timeout.Load()); timeout > 0 {
		defer time.AfterFunc(timeout, o.guard.LimitAll).Stop()
	}
	for chunk := range slices.Chunk(data, outputChunk) {
		if err := o.guard.Write(o.file, chunk); err != nil {
			return written, err
		}
		written += len(chunk)
	}
	return written, nil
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

// tell prints a message for the user.
func tell(format string, args ...any) {
	fmt.Fprintln(standardError, "sandbox:", printable.Lines(fmt.Sprintf(format, args...)))
}

// tellLosses says what a sandbox's name and volumes lack of what was last written to them.
func tellLosses(losses []string) {
	for _, loss := range losses {
		tell("%s", printable.Line(loss))
	}
}

// tellFailure prints err, unless it is only a status, and returns the status that it stands for.
func tellFailure(err error) exitStatus {
	if status, isStatus := errors.AsType[exitStatus](err); isStatus || err == nil {
		return status
	}
	tell("%v", err)
	switch {
	case errors.Is(err, sandbox.ErrCommandNotFound):
		return exitNotFound
	case errors.Is(err, sandbox.ErrNotExecutable):
		return exitNotExecutable
	}
	return exitFailed
}

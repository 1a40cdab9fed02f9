package main

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/printable"
	"github.com/sandbox/sandbox/internal/stall"
)

// outputGrace is how long a stream's reader may hold the program up once that has to end.
const outputGrace = 2 * time.Second

// These stand for the standard streams wherever a reader that has stalled must not keep a sandbox from ending.
var standardOutput, standardError = newOutlet(os.Stdout), newOutlet(os.Stderr)

// An outlet is an output stream whose reader can be given up on.
type outlet struct {
	file  *os.File
	mu    sync.Mutex
	guard *stall.Guard
}

func newOutlet(file *os.File) *outlet { return &outlet{file: file, guard: stall.NewGuard(outputGrace)} }

func (o *outlet) Write(data []byte) (int, error) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if err := o.guard.Write(o.file, data); err != nil {
		return 0, err
	}
	return len(data), nil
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

package wasm

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/tetratelabs/wazero/experimental/sys"

	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

const inputBuffer = 64 << 10

// An input is a pipe to a command. Both ends stop waiting when the command does.
type input struct {
	// process ends when the command does.
	process context.Context

	mu      sync.Mutex // guards the fields below
	changed wake.Cond
	pending []byte
	closed  bool
}

// write adds data to the pipe. It first waits while inputBuffer bytes are unread.
func (in *input) write(ctx context.Context, data []byte) error {
	defer context.AfterFunc(in.process, in.close)()
	in.mu.Lock()
	defer in.mu.Unlock()
	for len(in.pending) >= inputBuffer && !in.closed {
		if err := in.changed.Wait(ctx, &in.mu); err != nil {
			return err
		}
	}
	if in.closed {
		return provider.ErrInputClosed
	}
	in.pending = append(in.pending, data...)
	in.changed.Broadcast()
	return nil
}

func (in *input) close() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.closed = true
	in.changed.Broadcast()
}

// awaitLocked waits until there is data or the pipe is closed.
func (in *input) awaitLocked(ctx context.Context) error {
	for len(in.pending) == 0 && !in.closed {
		if err := in.changed.Wait(ctx, &in.mu); err != nil {
			return err
		}
	}
	return nil
}

func (in *input) Read(p []byte) (int, error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if err := in.awaitLocked(in.process); err != nil {
		return 0, err
	}
	if len(in.pending) == 0 {
		return 0, io.EOF
	}
	n := copy(p, in.pending)
	in.pending = in.pending[n:]
	in.changed.Broadcast()
	return n, nil
}

// Poll implements [sys.Pollable].
func (in *input) Poll(flag sys.Pflag, timeoutMillis int32) (bool, sys.Errno) {
	if flag != sys.POLLIN {
		return false, sys.ENOTSUP
	}
	ctx := in.process
	if timeoutMillis >= 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(timeoutMillis)*time.Millisecond)
		defer cancel()
	}
	in.mu.Lock()
	defer in.mu.Unlock()
	return in.awaitLocked(ctx) == nil, 0
}

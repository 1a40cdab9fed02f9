package main

import (
	"context"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/sandbox/sandbox"
)

// terminalSize returns the size of the user's terminal, or 80 by 24 if there is no terminal.
func terminalSize() sandbox.WindowSize {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if cols, rows, err := term.GetSize(int(file.Fd())); err == nil && cols > 0 {
			return sandbox.WindowSize{Rows: uint16(rows), Cols: uint16(cols)}
		}
	}
	return sandbox.WindowSize{Rows: 24, Cols: 80}
}

// makeRaw leaves echo and editing to the guest's terminal. It does nothing if file is not a terminal.
func makeRaw(file *os.File) (restore func()) {
	before, err := term.MakeRaw(int(file.Fd()))
	if err != nil {
		return func() {}
	}
	return func() { _ = term.Restore(int(file.Fd()), before) }
}

// forwardResizes passes changes in the terminal's size on to p until ctx ends. It polls, since not every
// system has a signal for a resize.
func forwardResizes(ctx context.Context, p *sandbox.Process) {
	last := terminalSize()
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(100 * time.Millisecond):
		}
		size := terminalSize()
		if size == last {
			continue
		}
		if err := p.Resize(ctx, size); err == nil { // otherwise the next round tries again
			last = size
		}
	}
}

package main

import (
	"context"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/sandbox/sandbox"
)

func terminalSize() sandbox.WindowSize {
	for _, file := range []*os.File{os.Stdout, os.Stdin} {
		if cols, rows, err := term.GetSize(int(file.Fd())); err == nil && cols > 0 {
			return sandbox.WindowSize{Rows: uint16(rows), Cols: uint16(cols)}
		}
	}
	return sandbox.WindowSize{Rows: 24, Cols: 80}
}

// makeRaw leaves echo and editing to the guest's terminal, if ours is one.
func makeRaw(file *os.File) (restore func()) {
	before, err := term.MakeRaw(int(file.Fd()))
	if err != nil {
		return func() {}
	}
	return func() { _ = term.Restore(int(file.Fd()), before) }
}

// forwardResizes polls, since not every system has a signal for it.
func forwardResizes(ctx context.Context, p *sandbox.Process) {
	for last := terminalSize(); ; {
		select {
		case <-ctx.Done():
			return
		case <-time.After(100 * time.Millisecond):
		}
		if size := terminalSize(); size != last && p.Resize(ctx, size) == nil {
			last = size
		}
	}
}

package main

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
)

// followInterval is how often `sandbox logs -f` looks for more.
const followInterval = 50 * time.Millisecond

// logsFlags are the flags of `sandbox logs`.
type logsFlags struct {
	follows bool
	tail    int
	command uint64
}

// logsCommand returns `sandbox logs`.
func logsCommand() *cobra.Command {
	var f logsFlags
	cmd := &cobra.Command{
		Use: "logs NAME", Short: "Print the output of a sandbox's command", Args: cobra.ExactArgs(1),
		Long: "Print the output of a sandbox's command. After `run -d`, the last 6 MiB or more are kept until the sandbox\n" +
			"is removed. Any other command has about its last MiB, for as long as it runs.",
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			err := f.print(ctx, m, args[0])
			if ctx.Err() != nil {
				return nil //nolint:nilerr // a signal is how following ends
			}
			return err
		}),
	}
	flags := cmd.Flags()
	flags.BoolVarP(&f.follows, "follow", "f", false, "go on until the command ends")
	flags.IntVarP(&f.tail, "tail", "n", -1, "start with the last `N` lines")
	registerCommandChoice(flags, &f.command)
	return cmd
}

func (f *logsFlags) print(ctx context.Context, m *sandbox.Manager, name string) error {
	conn, err := m.Connect(ctx, name)
	if errors.Is(err, sandbox.ErrNotRunning) && f.command == 0 {
		return f.printRecorded(ctx, name, nil)
	}
	if err != nil {
		return err
	}
	defer conn.Close()
	info := conn.Info()
	chosen, err := chooseCommand(ctx, conn, f.command)
	isEnding := err != nil && f.command == 0 // the main command may just have exited
	if chosen.Label == recordedLabel || isEnding {
		return f.printRecorded(ctx, cmp.Or(info.Name, info.ID), conn.Done())
	}
	if err != nil {
		return err
	}
	return f.printLive(ctx, conn, chosen)
}

// printRecorded prints a sandbox's outputFile. ended is nil if the sandbox is not running.
func (f *logsFlags) printRecorded(ctx context.Context, name string, ended <-chan struct{}) error {
	r, err := openOutput(name)
	if errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("no command is running in sandbox %q, and only `sandbox run -d` keeps output", name)
	}
	if err != nil {
		return err
	}
	defer func() { r.file.Close() }()
	isLast := !f.follows || ended == nil
	for tail := f.tail; ; tail = -1 {
		pieces, err := r.readNew()
		if err != nil {
			return err
		}
		if err := printPieces(lastLines(pieces, tail)); err != nil || isLast {
			return err
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-ended:
			isLast = true
		case <-time.After(followInterval):
		}
	}
}

// printLive prints what the guest still has of a command's output.
func (f *logsFlags) printLive(ctx context.Context, conn *sandbox.Connection, chosen sandbox.ProcessInfo) error {
	sofar := new(pieceList)
	p, err := conn.Attach(ctx, chosen.ID, sandbox.AttachOptions{
		Stdout: pieceWriter{sofar, false}, Stderr: pieceWriter{sofar, true},
	})
	if err != nil {
		return err
	}
	defer p.Detach()
	for tail := f.tail; ; {
		moment, cancel := context.WithTimeout(ctx, followInterval/10)
		_, err := p.Wait(moment)
		cancel()
		isRunning := errors.Is(err, context.DeadlineExceeded)
		if isRunning && p.Offset() < chosen.Offset {
			continue
		}
		if err := printPieces(lastLines(sofar.take(), tail)); err != nil {
			return err
		}
		tail = -1
		switch {
		case isRunning && f.follows:
		case isRunning, errors.Is(err, sandbox.ErrClosed), errors.Is(err, sandbox.ErrStopped):
			return nil
		default:
			return err
		}
	}
}

// maxPending is how much output printLive holds before the command waits for it.
const maxPending = 16 << 20

// A pieceList gathers output until it is printed.
type pieceList struct {
	// mu guards the rest.
	mu     sync.Mutex
	pieces []outputPiece
	size   int
}

func (l *pieceList) take() []outputPiece {
	l.mu.Lock()
	defer l.mu.Unlock()
	pieces := l.pieces
	l.pieces, l.size = nil, 0
	return pieces
}

// tryAdd reports false if the list is full.
func (l *pieceList) tryAdd(piece outputPiece) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.size > maxPending {
		return false
	}
	l.pieces = append(l.pieces, piece)
	l.size += len(piece.Data)
	return true
}

type pieceWriter struct {
	list     *pieceList
	isStderr bool
}

func (w pieceWriter) Write(data []byte) (int, error) {
	for piece := (outputPiece{w.isStderr, bytes.Clone(data)}); !w.list.tryAdd(piece); {
		time.Sleep(followInterval)
	}
	return len(data), nil
}

// lastLines returns the end of pieces that has count lines, or all of them if count is negative.
func lastLines(pieces []outputPiece, count int) []outputPiece {
	switch {
	case count < 0:
		return pieces
	case count == 0:
		return nil
	}
	isLastByte := true // a break there ends the last line, and starts none
	for i, piece := range slices.Backward(pieces) {
		for at, letter := range slices.Backward(piece.Data) {
			if letter == '\n' && !isLastByte {
				count--
			}
			isLastByte = false
			if count == 0 {
				return append([]outputPiece{{piece.Stderr, piece.Data[at+1:]}}, pieces[i+1:]...)
			}
		}
	}
	return pieces
}

func printPieces(pieces []outputPiece) error {
	for _, piece := range pieces {
		to := standardOutput
		if piece.Stderr {
			to = standardError
		}
		if _, err := to.Write(piece.Data); err != nil {
			return err
		}
	}
	return nil
}

package main

import (
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
)

// A hangUp notices that the user's terminal has been closed. To the library, the errors that
// a closed terminal gives would be a reason to kill the command with all that it started.
type hangUp struct {
	// terminals are the standard streams that were terminals at the start.
	terminals map[*os.File]bool
	// happened is closed once one of them has gone.
	happened chan struct{}
	once     sync.Once
}

func watchTerminals() *hangUp {
	h := &hangUp{terminals: map[*os.File]bool{}, happened: make(chan struct{})}
	for _, file := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		h.terminals[file] = isTerminal(file)
	}
	return h
}

// explains reports whether file is a terminal that has been closed, given its last error, if any.
func (h *hangUp) explains(file *os.File, err error) bool {
	isGone := h.terminals[file] && (errors.Is(err, syscall.EIO) || !isTerminal(file))
	if isGone {
		h.once.Do(func() { close(h.happened) })
	}
	return isGone
}

// check looks for a closed terminal that nothing has read or written.
func (h *hangUp) check() {
	for file := range h.terminals {
		h.explains(file, nil)
	}
}

// A terminalWriter drops the output that a closed terminal no longer takes.
type terminalWriter struct {
	*outlet
	hangUp *hangUp
}

func (w terminalWriter) Write(data []byte) (int, error) {
	n, err := w.outlet.Write(data)
	if err != nil && w.hangUp.explains(w.file, err) {
		return len(data), nil
	}
	return n, err
}

// A terminalReader is standard input. A closed terminal is not its end, at which a
// half-typed line would be taken for whole, so a Read then waits for the command to end.
type terminalReader struct {
	hangUp *hangUp
	ended  <-chan struct{}
}

func (r terminalReader) Read(buf []byte) (int, error) {
	n, err := os.Stdin.Read(buf)
	if err != nil && r.hangUp.explains(os.Stdin, err) {
		<-r.ended
		return 0, io.EOF
	}
	return n, err
}

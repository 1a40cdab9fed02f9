package main

import (
	"errors"
	"io"
	"os"
	"sync"
	"syscall"
)

// A hangUpWatcher notices that the user's terminal has been closed. The errors that a closed terminal gives
// must be kept from the library, which would kill the command and all that it started.
type hangUpWatcher struct {
	// terminals says which standard streams were terminals at the start.
	terminals map[*os.File]bool
	// happened is closed once one of those terminals has been closed.
	happened chan struct{}
	once     sync.Once
}

// watchTerminals notes which standard streams are terminals now.
func watchTerminals() *hangUpWatcher {
	h := &hangUpWatcher{terminals: map[*os.File]bool{}, happened: make(chan struct{})}
	for _, file := range []*os.File{os.Stdin, os.Stdout, os.Stderr} {
		h.terminals[file] = isTerminal(file)
	}
	return h
}

// hasClosed reports whether file is a terminal that has been closed, given the file's last error, if any.
// If so, it closes h.happened.
func (h *hangUpWatcher) hasClosed(file *os.File, err error) bool {
	isGone := h.terminals[file] && (errors.Is(err, syscall.EIO) || !isTerminal(file))
	if isGone {
		h.once.Do(func() { close(h.happened) })
	}
	return isGone
}

// check looks for a closed terminal that nothing has read or written.
func (h *hangUpWatcher) check() {
	for file := range h.terminals {
		h.hasClosed(file, nil)
	}
}

// A terminalWriter drops the output that a closed terminal no longer takes.
type terminalWriter struct {
	*outputStream
	hangUpWatcher *hangUpWatcher
}

func (w terminalWriter) Write(data []byte) (int, error) {
	n, err := w.outputStream.Write(data)
	if err != nil && w.hangUpWatcher.hasClosed(w.file, err) {
		return len(data), nil
	}
	return n, err
}

// A terminalReader is standard input. When the terminal is closed, Read waits for the command to end before
// it returns io.EOF, since the command would otherwise take a half-typed line for a whole line.
type terminalReader struct {
	hangUpWatcher *hangUpWatcher
	ended         <-chan struct{}
}

func (r terminalReader) Read(buf []byte) (int, error) {
	n, err := os.Stdin.Read(buf)
	if err != nil && r.hangUpWatcher.hasClosed(os.Stdin, err) {
		<-r.ended
		return 0, io.EOF
	}
	return n, err
}

//go:build linux

package guest

import (
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/guest/rawio"
	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/internal/sys/pipering"
)

// A streamWriter is the agent's direction of the stream.
type streamWriter interface {
	io.Writer
	mux.PartsWriter
}

// StandardStream returns the stream to the host of an agent that has it as its standard input and output.
func StandardStream() (io.ReadWriter, error) {
	input, err := openPollable(unix.Stdin)
	if err != nil {
		return nil, err
	}
	output, err := openPollable(unix.Stdout)
	if err != nil {
		return nil, err
	}
	reader, err := rawio.New(input)
	if err != nil {
		return nil, err
	}
	writer, err := newStreamWriter(output)
	if err != nil {
		return nil, err
	}
	return struct {
		io.Reader
		streamWriter
	}{reader, writer}, nil
}

// newStreamWriter returns the fastest writer for a pipe or a socket.
func newStreamWriter(output *os.File) (streamWriter, error) {
	raw, err := rawio.New(output)
	if err != nil {
		return nil, err
	}
	if info, err := output.Stat(); err == nil && info.Mode().Type() == fs.ModeNamedPipe {
		return pipeWriter{pipering.NewWriter(output), raw}, nil
	}
	return raw, nil
}

// A pipeWriter lends large writes to a pipe, and keeps small ones, such as a download's credit, from the scheduler.
type pipeWriter struct {
	*pipering.Writer
	small *rawio.File
}

func (w pipeWriter) Write(p []byte) (int, error) {
	if len(p) < pipering.MinLent {
		return w.small.Write(p)
	}
	return w.Writer.Write(p)
}

// openPollable returns a non-blocking file for fd, so that a read or write that waits does not hold a thread.
// It duplicates fd, since package os may have registered the original with the poller already.
func openPollable(fd int) (*os.File, error) {
	duplicate, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(duplicate, true); err != nil {
		unix.Close(duplicate)
		return nil, err
	}
	return os.NewFile(uintptr(duplicate), "host"), nil
}

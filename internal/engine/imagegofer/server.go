//go:build linux

package imagegofer

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"

	"github.com/sandbox/sandbox/internal/sys/localsock"
)

// fileName matches the names of a checkpoint's files. A name such as optionsFile would change what runsc does with an
// image that is restored from a directory.
var fileName = regexp.MustCompile(`^[a-z_]+\.img$`)

var (
	errProtocol   = errors.New("the checkpoint's gofer has broken its protocol")
	errUnreadable = errors.New("read the saved memory")
)

// Files are one image, which is either read or written. The other function is nil.
type Files struct {
	Open   func(name string) (*io.SectionReader, error)
	Create func(name string) (io.WriteCloser, error)
}

// A Server serves one gofer.
type Server struct {
	// Dir is the directory to give runsc as the image's.
	Dir string

	stop context.CancelFunc
	done chan struct{}
	err  error
}

// Serve makes a new directory in parent, and serves files to the first gofer that connects there.
func Serve(parent string, files Files) (*Server, error) {
	dir, err := os.MkdirTemp(parent, "image-")
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(dir, optionsFile), []byte("{}"), 0o600); err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	listener, err := localsock.Listen("unix", filepath.Join(dir, socketFile))
	if err != nil {
		return nil, errors.Join(err, os.RemoveAll(dir))
	}
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{Dir: dir, stop: stop, done: make(chan struct{})}
	go func() {
		defer stop() // which hangs up, after the failure can be seen
		defer close(s.done)
		s.err = serveFirst(ctx, listener, files)
	}()
	return s, nil
}

// Done is closed once the gofer has gone, or has been hung up on.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close hangs up, and returns the failure of the files or the gofer, if there was one. It may be called more than once.
func (s *Server) Close() error {
	s.stop()
	<-s.done
	os.RemoveAll(s.Dir) // what is left goes with the parent
	return s.err
}

// serveFirst leaves the connection open until ctx ends.
func serveFirst(ctx context.Context, listener *net.UnixListener, files Files) error {
	defer context.AfterFunc(ctx, func() { listener.Close() })()
	conn, err := localsock.Accept(listener)
	listener.Close()
	if err != nil {
		return unlessHangUp(err)
	}
	context.AfterFunc(ctx, func() { conn.Close() })
	_ = conn.SetWriteBuffer(2 * maxTransfer) // so that the next read is decrypted while the gofer takes this one
	s := &session{Files: files, in: bufio.NewReader(conn), out: conn, buffer: make([]byte, maxTransfer)}
	for {
		var req request
		if err := binary.Read(s.in, binary.BigEndian, &req); err != nil {
			return unlessHangUp(err)
		}
		if err := s.handle(req); err != nil {
			return unlessHangUp(err)
		}
	}
}

// unlessHangUp drops the errors of the connection. Why that has ended shows in runsc's error, or in the sandbox's.
func unlessHangUp(err error) error {
	if errors.Is(err, errUnreadable) { // the connection that has failed may be a remote store's
		return err
	}
	if _, isOfConnection := errors.AsType[*net.OpError](err); isOfConnection {
		return nil
	}
	if err == io.EOF || err == io.ErrUnexpectedEOF { //nolint:errorlint // a file's error may wrap these
		return nil
	}
	return err
}

// A session is the server's side of one connection. It does not trust the gofer.
type session struct {
	Files
	in     *bufio.Reader
	out    io.Writer
	buffer []byte

	names   []string
	readers []*io.SectionReader
	// writers has nil for a file that is finished.
	writers []io.WriteCloser
}

func (s *session) handle(req request) error {
	if req.Length > maxTransfer {
		return errProtocol
	}
	data := s.buffer[:req.Length]
	isWriter := int64(req.File) < int64(len(s.writers)) && s.writers[req.File] != nil
	switch {
	case req.Op == opOpen && s.Open != nil:
		return s.open(data)
	case req.Op == opCreate && s.Create != nil:
		return s.create(data)
	case req.Op == opRead && int64(req.File) < int64(len(s.readers)):
		if _, err := s.readers[req.File].ReadAt(data, req.Offset); err != nil {
			return fmt.Errorf("%w: %w", errUnreadable, err)
		}
		_, err := s.out.Write(data)
		return err
	case req.Op == opAppend && isWriter:
		if _, err := io.ReadFull(s.in, data); err != nil {
			return err
		}
		_, err := s.writers[req.File].Write(data)
		return err
	case req.Op == opFinish && isWriter:
		w := s.writers[req.File]
		s.writers[req.File] = nil
		if err := w.Close(); err != nil {
			return err
		}
		return s.answer(0)
	}
	return errProtocol
}

func (s *session) answer(n int64) error { return binary.Write(s.out, binary.BigEndian, n) }

// readName reads a name that has not come before into buffer.
func (s *session) readName(buffer []byte) (string, error) {
	if _, err := io.ReadFull(s.in, buffer); err != nil {
		return "", err
	}
	name := string(buffer)
	if len(name) > maxName || !fileName.MatchString(name) || len(s.names) == maxFiles || slices.Contains(s.names, name) {
		return "", fmt.Errorf("%w: it asks for the file %.64q", errProtocol, name)
	}
	s.names = append(s.names, name)
	return name, nil
}

func (s *session) open(buffer []byte) error {
	name, err := s.readName(buffer)
	if err != nil {
		return err
	}
	r, err := s.Open(name)
	if errors.Is(err, fs.ErrNotExist) {
		return s.answer(-1)
	}
	if err != nil {
		return err
	}
	s.readers = append(s.readers, r)
	return s.answer(r.Size())
}

func (s *session) create(buffer []byte) error {
	name, err := s.readName(buffer)
	if err != nil {
		return err
	}
	w, err := s.Create(name)
	if err != nil {
		return err
	}
	s.writers = append(s.writers, w)
	return s.answer(0)
}

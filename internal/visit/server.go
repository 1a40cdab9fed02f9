package visit

import (
	"errors"
	"net"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/localsock"
)

const (
	// hangUpTime is how long visitors have to learn of a sandbox's end, before its owner goes on and perhaps exits.
	hangUpTime = time.Second
	// acceptPause follows a failure to accept, such as a lack of descriptors.
	acceptPause = 100 * time.Millisecond
)

// A Server serves the visitors of one sandbox.
type Server struct {
	listener *net.UnixListener
	serving  sync.WaitGroup
	// closing is closed when the visitors' time to hang up has passed.
	closing chan struct{}
}

// Listen serves each visitor at path with a workload from newWorkload.
func Listen(path string, newWorkload func() wire.Workload) (*Server, error) {
	listener, err := localsock.Listen("unix", path)
	if err != nil {
		return nil, err
	}
	s := &Server{listener: listener, closing: make(chan struct{})}
	s.serving.Go(func() { s.accept(newWorkload) })
	return s, nil
}

func (s *Server) accept(newWorkload func() wire.Workload) {
	for {
		conn, err := localsock.Accept(s.listener)
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			time.Sleep(acceptPause)
			continue
		}
		served := make(chan struct{})
		s.serving.Go(func() {
			defer close(served)
			_ = wire.Serve(conn, newWorkload()) // it ends when the visitor hangs up
		})
		go func() {
			defer conn.Close()
			select {
			case <-served:
			case <-s.closing:
			}
		}()
	}
}

// Close waits a moment for the visitors to hang up, and then ends their connections.
func (s *Server) Close() {
	s.listener.Close()
	overdue := time.AfterFunc(hangUpTime, func() { close(s.closing) })
	defer overdue.Stop()
	s.serving.Wait()
}

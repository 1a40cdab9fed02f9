//go:build linux

package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// serve accepts requests on the control socket until the host closes it or dies.
func (s *supervisor) serve(control int) {
	for {
		rights := make([]byte, unix.CmsgSpace(maxFiles*4))
		n, size, _, _, err := unix.Recvmsg(control, make([]byte, 1), rights, unix.MSG_CMSG_CLOEXEC)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return
		}
		if files := filesIn(rights[:size]); len(files) >= 2 {
			go s.serveRequest(files[0], files[1], files[2:])
		}
	}
}

// filesIn returns the files whose descriptors came as the control data of one message.
func filesIn(rights []byte) (files []*os.File) {
	messages, _ := unix.ParseSocketControlMessage(rights) // the kernel wrote them
	if len(messages) != 1 {
		return nil
	}
	fds, _ := unix.ParseUnixRights(&messages[0])
	for _, fd := range fds {
		files = append(files, os.NewFile(uintptr(fd), "sandbox"))
	}
	return files
}

// serveRequest handles the one request on conn, ends its output, and sends the reply.
func (s *supervisor) serveRequest(conn, output *os.File, files []*os.File) {
	defer conn.Close()
	err := s.readAndHandle(conn, output, files)
	// Closing alone would not end the output, since a runtime may have passed the socket on.
	_ = unix.Shutdown(int(output.Fd()), unix.SHUT_WR)
	output.Close()
	var result reply
	if err != nil {
		result.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(result) // the host may have hung up
}

// readAndHandle reads a request from conn and handles it. The request is cancelled if the host hangs up.
func (s *supervisor) readAndHandle(conn, output *os.File, files []*os.File) error {
	var req request
	if err := json.NewDecoder(conn).Decode(&req); err != nil {
		return err
	}
	if len(req.Keep) > 0 {
		return s.keep(req.Keep, files)
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		_, _ = io.Copy(io.Discard, conn) // the host sends nothing more, so this returns when it hangs up
		cancel()
	}()
	return s.handle(ctx, req, output)
}

// handle does what req asks.
func (s *supervisor) handle(ctx context.Context, req request, output *os.File) error {
	if req.DiskUsage { // answered without requestMu, so that it need not wait for a save
		return s.writeDiskUsage(output)
	}
	s.requestMu.Lock()
	defer s.requestMu.Unlock()
	switch {
	case req.Show != nil:
		return s.show(*req.Show)
	case req.CheckpointDir != "":
		return s.showAt(Memory, Shown{Path: req.CheckpointDir, Writable: true})
	case req.Mount != nil:
		return s.mountWhileRunning(*req.Mount)
	case req.Changes != nil:
		write := func(w provider.TreeWriter) error { return s.writeChanges(ctx, *req.Changes, w) }
		return tree.Encode(output, write)
	case len(req.Relock) > 0:
		return s.relock(ctx, req.Relock, output)
	case req.DropInterfaceNews:
		return dropInterfaceNews(ctx)
	case req.CoverLimits:
		return s.coverLimits(ctx)
	case req.SharedMemoryFor != nil:
		return resizeSharedMemory(*req.SharedMemoryFor)
	case req.Sync:
		return s.syncDisk()
	case len(req.Run) > 0:
		return s.runHelper(ctx, req.Run, output)
	}
	return errors.New("the supervisor got an unknown request")
}

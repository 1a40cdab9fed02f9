//go:build linux

package supervisor

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// Each request has two sockets, sent over the control socket: one for itself and
// its reply, and one for its output. Closing the first cancels it.
type request struct {
	Show    *Shown
	Lend    string
	Mount   *Mount
	Changes *int
	Run     []string
	Sync    bool

	DiskUsage bool
}

type reply struct{ Error string }

// Show binds a host path where the runtime can see it.
func (p *Process) Show(ctx context.Context, shown Shown) error {
	return p.call(ctx, request{Show: &shown}, nil)
}

// Lend shows a directory at [Memory], for a checkpoint to be written in.
func (p *Process) Lend(ctx context.Context, dir string) error {
	return p.call(ctx, request{Lend: dir}, nil)
}

// Mount makes an overlay, and puts it into a guest that shares the host's kernel, or else in its slot.
func (p *Process) Mount(ctx context.Context, m Mount) error {
	return p.call(ctx, request{Mount: &m}, nil)
}

// Changes writes layers that the supervisor holds, with the guest's ids.
func (p *Process) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := p.call(ctx, request{Changes: &n}, func(r io.Reader) error { return tree.Decode(r, w) }); err != nil {
			return err
		}
	}
	return nil
}

// Sync writes out the guest's disk, and fails if any write to it has ever failed.
func (p *Process) Sync(ctx context.Context) error {
	return p.call(ctx, request{Sync: true}, nil)
}

// Run runs a command beside the runtime, and gives its output to read, if that is set.
func (p *Process) Run(ctx context.Context, command []string, read func(io.Reader) error) error {
	return p.call(ctx, request{Run: command}, read)
}

func (p *Process) call(ctx context.Context, req request, read func(io.Reader) error) error {
	conn, output, err := p.dial()
	if err != nil {
		return err
	}
	hangUp := func() {
		conn.Close()
		output.Close()
	}
	defer hangUp()
	defer context.AfterFunc(ctx, hangUp)()
	err = json.NewEncoder(conn).Encode(req)
	var readErr error
	if err == nil && read != nil {
		// Output that is cut short is explained by the reply.
		if readErr = read(output); readErr != nil && !errors.Is(readErr, io.ErrUnexpectedEOF) && ctx.Err() == nil {
			return readErr
		}
	}
	go io.Copy(io.Discard, output) //nolint:errcheck // it ends with the call
	var answer reply
	if err == nil {
		err = json.NewDecoder(conn).Decode(&answer)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return fmt.Errorf("%w: its supervisor has gone", provider.ErrDead)
	case answer.Error != "":
		return errors.New(printable.Line(answer.Error))
	}
	return readErr
}

func (p *Process) dial() (conn, output *os.File, err error) {
	conn, theirConn, err := socketPair()
	if err != nil {
		return nil, nil, err
	}
	defer theirConn.Close()
	output, theirOutput, err := socketPair()
	if err != nil {
		conn.Close()
		return nil, nil, err
	}
	defer theirOutput.Close()
	if raw, err := p.control.SyscallConn(); err == nil {
		_ = raw.Write(func(fd uintptr) bool { // if this fails, the call sees its sockets end
			rights := unix.UnixRights(int(theirConn.Fd()), int(theirOutput.Fd()))
			return !errors.Is(unix.Sendmsg(int(fd), []byte{0}, rights, nil, unix.MSG_NOSIGNAL), unix.EAGAIN)
		})
	}
	return conn, output, nil
}

// serve answers requests until the host has gone.
func (s *stage) serve() {
	for {
		rights := make([]byte, unix.CmsgSpace(2*4))
		n, size, _, _, err := unix.Recvmsg(controlFD, make([]byte, 1), rights, unix.MSG_CMSG_CLOEXEC)
		if errors.Is(err, unix.EINTR) {
			continue
		}
		if n <= 0 {
			return
		}
		if messages, _ := unix.ParseSocketControlMessage(rights[:size]); len(messages) == 1 {
			if fds, _ := unix.ParseUnixRights(&messages[0]); len(fds) == 2 {
				go s.answer(os.NewFile(uintptr(fds[0]), "request"), os.NewFile(uintptr(fds[1]), "output"))
			}
		}
	}
}

func (s *stage) answer(conn, output *os.File) {
	defer conn.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var req request
	err := json.NewDecoder(conn).Decode(&req)
	if err == nil {
		go func() {
			_, _ = io.Copy(io.Discard, conn) // any end is the host's
			cancel()
		}()
		err = s.carryOut(ctx, req, output)
	}
	_ = unix.Shutdown(int(output.Fd()), unix.SHUT_WR) // a runtime may have passed it on
	output.Close()
	var answer reply
	if err != nil {
		answer.Error = err.Error()
	}
	_ = json.NewEncoder(conn).Encode(answer) // the host may have given up
}

func (s *stage) carryOut(ctx context.Context, req request, output *os.File) error {
	if req.DiskUsage { // it need not wait for a save
		return s.writeDiskUsage(output)
	}
	s.busy.Lock()
	defer s.busy.Unlock()
	switch {
	case req.Show != nil:
		return s.show(*req.Show)
	case req.Lend != "":
		return s.showAt(Memory, Shown{Path: req.Lend, Writable: true})
	case req.Mount != nil:
		return s.mountLater(*req.Mount)
	case req.Changes != nil:
		return tree.Encode(output, func(w provider.TreeWriter) error { return s.writeChanges(ctx, *req.Changes, w) })
	case req.Sync:
		return s.syncDisk()
	case len(req.Run) > 0:
		return s.runBeside(ctx, req.Run, output)
	}
	return errors.New("an unknown request")
}

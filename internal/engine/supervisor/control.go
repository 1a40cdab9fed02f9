//go:build linux

package supervisor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/relock"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// A request asks a running supervisor to do one thing, so only one field is set. The host sends two sockets for it
// over the control socket: one carries the request and its reply, and the other its output. Closing the first cancels
// the request.
type request struct {
	Show *Shown
	// CheckpointDir is the directory to show, writable, at [Memory].
	CheckpointDir string `json:"Lend"`
	Mount         *Mount
	// Changes is the number of the layer to write to the output.
	Changes *int
	Run     []string
	Sync    bool

	DiskUsage         bool
	Relock            []relock.Lock
	CoverLimits       bool
	DropInterfaceNews bool
	// SharedMemoryFor is the memory limit to fit the guest's shared memory to.
	SharedMemoryFor *int64
	// Keep names each of files, which are sent after the two sockets, for the supervisor to hold for later owners.
	Keep  []string `json:",omitzero"`
	files []syscall.Conn
}

// A reply ends a request. Error is empty if the request succeeded.
type reply struct{ Error string }

// Show binds a host path into the plan's ShowAt, where the runtime can see it.
func (p *Process) Show(ctx context.Context, shown Shown) error {
	return p.call(ctx, request{Show: &shown}, nil)
}

// ShareCheckpointDir binds dir, writable, at [Memory], for the runtime to write a checkpoint in.
func (p *Process) ShareCheckpointDir(ctx context.Context, dir string) error {
	return p.call(ctx, request{CheckpointDir: dir}, nil)
}

// Mount makes the overlay for m. The supervisor puts it in its slot if m has one, and otherwise straight into the
// guest, which must then share the host's kernel.
func (p *Process) Mount(ctx context.Context, m Mount) error {
	return p.call(ctx, request{Mount: &m}, nil)
}

// Changes writes the changes of layers that the supervisor holds, with the guest's ids.
func (p *Process) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		decode := func(r io.Reader) error { return tree.Decode(r, w) }
		if err := p.call(ctx, request{Changes: &n}, decode); err != nil {
			return err
		}
	}
	return nil
}

// Sync writes out the guest's disk, and fails if any write to it has ever failed.
func (p *Process) Sync(ctx context.Context) error {
	return p.call(ctx, request{Sync: true}, nil)
}

// Run runs a command in the supervisor's namespaces but outside the guest's cgroups. It gives the command's output to
// read, if that is set.
func (p *Process) Run(ctx context.Context, command []string, read func(io.Reader) error) error {
	return p.call(ctx, request{Run: command}, read)
}

// call sends req to the supervisor, gives the request's output to read if that is set, and waits for the reply.
func (p *Process) call(ctx context.Context, req request, read func(io.Reader) error) error {
	conn, output, err := p.dial(req.files)
	if err != nil {
		return err
	}
	hangUp := func() {
		conn.Close()
		output.Close()
	}
	defer hangUp()
	stop := context.AfterFunc(ctx, hangUp)
	defer stop()

	if err := json.NewEncoder(conn).Encode(req); err != nil {
		return cmp.Or(ctx.Err(), errSupervisorGone)
	}
	var readErr error
	if read != nil {
		readErr = read(output)
	}
	// If the output was only cut short, the reply has the reason.
	if readErr != nil && !errors.Is(readErr, io.ErrUnexpectedEOF) && ctx.Err() == nil {
		return readErr
	}
	go io.Copy(io.Discard, output) //nolint:errcheck // hangUp ends the copy
	var result reply
	err = json.NewDecoder(conn).Decode(&result)
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return errSupervisorGone
	case result.Error != "":
		return errors.New(printable.Line(result.Error))
	}
	return readErr
}

// errSupervisorGone is the error of a request whose sockets ended without a reply.
var errSupervisorGone = fmt.Errorf("%w: the sandbox's supervisor has gone", provider.ErrDead)

// dial opens the two sockets of a new request, and sends files with them.
func (p *Process) dial(files []syscall.Conn) (conn, output *os.File, err error) {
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
	p.sendFiles(append([]syscall.Conn{theirConn, theirOutput}, files...), nil)
	return conn, output, nil
}

// sendFiles passes the supervisor the descriptors fds, and then those of files. It reports no failure, because the
// caller then sees its request's sockets end.
func (p *Process) sendFiles(files []syscall.Conn, fds []int) {
	if len(files) > 0 {
		if raw, err := files[0].SyscallConn(); err == nil {
			_ = raw.Control(func(fd uintptr) { p.sendFiles(files[1:], append(fds, int(fd))) }) // which keeps fd open
		}
		return
	}
	raw, err := p.control.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Write(func(fd uintptr) bool {
		err := unix.Sendmsg(int(fd), []byte{0}, unix.UnixRights(fds...), nil, unix.MSG_NOSIGNAL)
		return !errors.Is(err, unix.EAGAIN)
	})
}

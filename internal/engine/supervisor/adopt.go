//go:build linux

package supervisor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/limiter"
	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/provider"
)

// This file is the owners' part in outliving: the one that goes, and the one that adopts.

// oldestAdopted is the lowest version of a supervisor that this release can take over. It must never rise.
const oldestAdopted = 3

// maxFiles bounds the descriptors in one message to or from a supervisor.
const maxFiles = 16

// SetTerms says how long the supervisor stays once this process has gone. trace, if set, is a connection on which the
// runtime reports. Calls must not overlap.
func (p *Process) SetTerms(ctx context.Context, terms Terms, trace syscall.Conn) error {
	if terms.For == 0 {
		withdrawTerms(p.work)
		return nil
	}
	if !p.isKept {
		if err := p.sendEstate(ctx, trace); err != nil {
			return err
		}
		p.isKept = true
	}
	return WriteRecord(p.work, termsFile, terms)
}

// sendEstate has the supervisor keep a copy of each of this process's connections to the guest.
func (p *Process) sendEstate(ctx context.Context, trace syscall.Conn) error {
	stream, isPair := p.Stream.(pipePair)
	if !isPair {
		socket := p.Stream.(*os.File)
		stream = newPipePair(socket, socket)
	}
	req := request{Keep: []string{keptOutput, keptInput, keptLog}}
	req.files = []syscall.Conn{stream.from, stream.to, p.logPipe}
	if trace != nil {
		req.Keep = append(req.Keep, keptTrace)
		req.files = append(req.files, trace)
	}
	return p.call(ctx, req, nil)
}

// LetGo makes [Process.Stop] leave the supervisor running, under its terms.
func (p *Process) LetGo() { p.isLetGo.Store(true) }

// Hold undoes [Process.LetGo].
func (p *Process) Hold() { p.isLetGo.Store(false) }

// IsLetGo reports whether [Process.LetGo] is in force.
func (p *Process) IsLetGo() bool { return p.isLetGo.Load() }

// disconnect is Stop for a supervisor that is to run on. The control socket goes last, since the supervisor then
// starts to read the others.
func (p *Process) disconnect() {
	p.Stream.Close()
	p.logPipe.Close()
	if p.Limiter != nil {
		p.Limiter.Close()
	}
	p.control.Close()
	if p.cmd == nil {
		p.adopted.Close()
		return
	}
	go p.cmd.Wait() //nolint:errcheck // this only keeps a child that ends from staying as a zombie
}

// Adopt takes over the supervisor in workDir, which has no owner. The result has been let go: call [Process.Hold] once
// the guest has answered. trace is as in [Process.SetTerms], and is the caller's to read.
func Adopt(ctx context.Context, workDir string, exitSave ExitSave) (_ *Process, trace *os.File, _ error) {
	conn, err := localsock.Dial(ctx, filepath.Join(workDir, adoptionSocket))
	if err != nil {
		return nil, nil, cmp.Or(ctx.Err(), goneOr(err))
	}
	defer conn.Close()
	defer context.AfterFunc(ctx, func() { conn.Close() })()
	p := &Process{work: workDir, exitSave: exitSave, isKept: true}
	if p.pid, p.adopted, err = openPeer(conn); err != nil {
		return nil, nil, err
	}
	files, err := receiveEstate(conn)
	if err == nil {
		p.control, err = conn.File()
	}
	if err != nil {
		p.adopted.Close()
		for _, file := range files {
			file.Close()
		}
		return nil, nil, cmp.Or(ctx.Err(), err)
	}
	p.LetGo()
	p.Stream = newPipePair(files[keptOutput], files[keptInput])
	p.readLog(files[keptLog])
	if conn := files[keptLimiter]; conn != nil {
		p.Limiter = limiter.NewClient(conn)
	}
	return p, files[keptTrace], nil
}

// goneOr returns errSupervisorGone if err, from its socket, says so. A failure of this process's own, such as a lack of
// descriptors, must not cost the guest its life.
func goneOr(err error) error {
	for _, gone := range []error{unix.ENOENT, unix.ECONNREFUSED, unix.ECONNRESET, io.EOF} {
		if errors.Is(err, gone) {
			return errSupervisorGone
		}
	}
	return err
}

// openPeer returns the id of the process at the other end of conn, and a pidfd for it.
func openPeer(conn *net.UnixConn) (pid int, pidfd *os.File, _ error) {
	peer, err := localsock.Peer(conn)
	if err != nil {
		return 0, nil, err
	}
	if peer.Pid == 0 {
		return 0, nil, fmt.Errorf("%w: the sandbox runs in another PID namespace", errors.ErrUnsupported)
	}
	fd, err := unix.PidfdOpen(int(peer.Pid), unix.PIDFD_NONBLOCK)
	if errors.Is(err, unix.ESRCH) {
		return 0, nil, errSupervisorGone
	}
	if err != nil {
		return 0, nil, os.NewSyscallError("pidfd_open", err)
	}
	return int(peer.Pid), os.NewFile(uintptr(fd), "supervisor"), nil
}

// receiveEstate reads the supervisor's bequest, and returns its files by name, even with an error.
func receiveEstate(conn *net.UnixConn) (map[string]*os.File, error) {
	text, rights := make([]byte, 4<<10), make([]byte, unix.CmsgSpace(maxFiles*4))
	n, size, _, _, err := conn.ReadMsgUnix(text, rights)
	if err != nil || n == 0 {
		return nil, goneOr(cmp.Or(err, io.EOF))
	}
	var message bequest
	err = json.Unmarshal(text[:n], &message)
	files := map[string]*os.File{}
	for i, file := range filesIn(rights[:size]) {
		if i >= len(message.Files) {
			file.Close()
			continue
		}
		files[message.Files[i]] = file
	}
	switch {
	case err != nil:
		return files, err
	case message.Version < oldestAdopted || message.Version > version:
		return files, fmt.Errorf("%w: the sandbox's supervisor has version %d, and this release adopts up to %d; upgrade",
			errors.ErrUnsupported, message.Version, version)
	case len(files) != len(message.Files):
		return files, fmt.Errorf("%w: this process may open no more files", provider.ErrLimit)
	}
	return files, nil
}

// awaitAdopted waits until a supervisor that is not this process's child has ended, with all its namespace.
func (p *Process) awaitAdopted() {
	defer p.adopted.Close()
	raw, err := p.adopted.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Read(func(fd uintptr) bool { // a pidfd becomes readable when its process ends
		ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		return ready > 0
	})
}

// killAdopted kills a supervisor that is not this process's child.
func (p *Process) killAdopted() {
	if raw, err := p.adopted.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) }) // it may have ended
	}
}

//go:build linux

package imagegofer

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// kernelFD is the socket to gVisor's kernel.
	kernelFD = 3
	// maxCall bounds one of the kernel's calls, and maxShared the files that it may share.
	maxCall   = 1 << 20
	maxShared = 1024

	modeRead, modeWrite = 1, 2
)

// A gofer answers the calls of gVisor's package stateipc. They are JSON, with descriptors attached.
type gofer struct {
	// serverMu is held for each exchange with the server.
	serverMu sync.Mutex
	server   *os.File

	files []*imageFile
	// sharedMu guards shared, which has the kernel's own files that it reads into or writes from, by their handles.
	sharedMu sync.Mutex
	shared   []*os.File
}

// Run is the gofer's main function. dir is where a [Server]'s directory appears. It returns once the kernel has hung
// up, and ends the process if the server hangs up or anything fails, which the kernel takes as a failed read or write.
func Run(dir string) error {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	if err := unix.Connect(fd, &unix.SockaddrUnix{Name: filepath.Join(dir, socketFile)}); err != nil {
		return err
	}
	_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, 2*maxTransfer) // it only saves time
	if err := confine(dir); err != nil {
		return err
	}
	go exitAtHangUp(fd)
	g := &gofer{server: os.NewFile(uintptr(fd), "server")}
	for {
		if err := g.answerCall(); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

// confine gives up the filesystem and every capability, before anything of the kernel's is read.
func confine(dir string) error {
	if err := errors.Join(unix.Chroot(dir), unix.Chdir("/")); err != nil {
		return err
	}
	if _, _, errno := syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1, 0); errno != 0 {
		return errno
	}
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var none [2]unix.CapUserData
	_, _, errno := syscall.AllThreadsSyscall(unix.SYS_CAPSET,
		uintptr(unsafe.Pointer(&header)), uintptr(unsafe.Pointer(&none)), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func exitAtHangUp(fd int) {
	events := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLRDHUP}}
	for events[0].Revents == 0 {
		_, _ = unix.Poll(events, -1) // only a signal fails it
	}
	os.Exit(1)
}

// A call has the arguments of every method.
type call struct {
	Method string `json:"method"`
	Arg    struct {
		Path string `json:"path"`
		Mode int    `json:"mode"`
	} `json:"arg"`
}

// A result has the results of every method.
type result struct {
	Handle       int `json:"handle"`
	MaxBytes     int `json:"max_io_bytes"`
	MaxRanges    int `json:"max_ranges"`
	MaxParallel  int `json:"max_parallel"`
	WindowLength int `json:"packet_window_length"`

	window *os.File
}

func (g *gofer) answerCall() error {
	var c call
	source := new(callReader)
	if err := json.NewDecoder(io.LimitReader(source, maxCall)).Decode(&c); err != nil {
		return err
	}
	var answer struct {
		Success bool   `json:"success"`
		Err     string `json:"err"`
		Result  result `json:"result"`
	}
	var err error
	switch {
	case c.Method == "AsyncFileServer.Open" && source.file == nil:
		answer.Result, err = g.open(c.Arg.Path, c.Arg.Mode)
	case c.Method == "AsyncFileServer.RegisterClientFile" && source.file != nil:
		answer.Result.Handle, err = g.share(source.file)
	case c.Method == "AsyncFileServer.Close" && source.file == nil: // the kernel shuts the file's window itself
	default:
		return fmt.Errorf("unknown call %.64q", c.Method)
	}
	if answer.Success = err == nil; !answer.Success {
		answer.Err = err.Error()
	}
	text, err := json.Marshal(answer)
	if err != nil {
		return err
	}
	var rights []byte
	if window := answer.Result.window; window != nil {
		defer window.Close()
		rights = unix.UnixRights(int(window.Fd()))
	}
	return unix.Sendmsg(kernelFD, text, rights, nil, unix.MSG_NOSIGNAL)
}

// A callReader reads from the kernel, and keeps the descriptor that comes with a call.
type callReader struct{ file *os.File }

func (r *callReader) Read(p []byte) (int, error) {
	control := make([]byte, unix.CmsgSpace(4))
	n, controlSize, _, _, err := unix.Recvmsg(kernelFD, p, control, unix.MSG_CMSG_CLOEXEC)
	if errors.Is(err, unix.EINTR) {
		return 0, nil
	}
	if err != nil || n == 0 {
		return 0, io.EOF
	}
	messages, err := unix.ParseSocketControlMessage(control[:controlSize])
	for _, message := range messages {
		fds, err := unix.ParseUnixRights(&message)
		if err != nil || len(fds) != 1 || r.file != nil {
			return 0, errors.New("a call has more than one descriptor")
		}
		r.file = os.NewFile(uintptr(fds[0]), "shared")
	}
	return n, err
}

func (g *gofer) share(file *os.File) (handle int, _ error) {
	g.sharedMu.Lock()
	defer g.sharedMu.Unlock()
	if len(g.shared) == maxShared {
		file.Close()
		return 0, unix.EMFILE
	}
	g.shared = append(g.shared, file)
	return len(g.shared) - 1, nil
}

// sharedFile returns the file with a handle, or nil, whose methods fail.
func (g *gofer) sharedFile(handle uint32) *os.File {
	g.sharedMu.Lock()
	defer g.sharedMu.Unlock()
	if int64(handle) >= int64(len(g.shared)) {
		return nil
	}
	return g.shared[handle]
}

// open opens or creates a file at the server, and starts to serve its window. The server bounds the number of files.
func (g *gofer) open(name string, mode int) (result, error) {
	op, isKnown := map[int]operation{modeRead: opOpen, modeWrite: opCreate}[mode]
	if !isKnown {
		return result{}, unix.EINVAL
	}
	g.serverMu.Lock()
	size, err := g.askLocked(request{Op: op, Length: uint32(len(name))}, []byte(name))
	g.serverMu.Unlock()
	if err != nil {
		return result{}, err
	}
	if size < 0 {
		return result{}, fs.ErrNotExist
	}
	f := &imageFile{gofer: g, number: uint32(len(g.files)), size: size, buffer: make([]byte, maxTransfer)}
	g.files = append(g.files, f)
	w, windowFile, err := newWindow()
	if err != nil {
		return result{}, err
	}
	handle := f.read
	if op == opCreate {
		handle = f.write
	}
	go func() {
		if err := w.serve(handle); err != nil {
			os.Exit(1)
		}
	}()
	return result{
		Handle: int(f.number), MaxBytes: maxTransfer, MaxRanges: maxRanges, MaxParallel: maxParallel,
		WindowLength: len(w.memory), window: windowFile,
	}, nil
}

// sendLocked sends a request, and the bytes that follow it. The caller holds serverMu.
func (g *gofer) sendLocked(req request, data []byte) error {
	if err := binary.Write(g.server, binary.BigEndian, req); err != nil || len(data) == 0 {
		return err
	}
	_, err := g.server.Write(data)
	return err
}

// askLocked is sendLocked for a request that is answered with a number.
func (g *gofer) askLocked(req request, data []byte) (answer int64, _ error) {
	if err := g.sendLocked(req, data); err != nil {
		return 0, err
	}
	err := binary.Read(g.server, binary.BigEndian, &answer)
	return answer, err
}

//go:build linux

package intercept

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A notification is the kernel's struct seccomp_notif.
type notification struct {
	id     uint64
	thread uint32
	_      uint32
	number int32
	_      uint32
	_      uint64
	args   [6]uint64
}

// A reply is the kernel's struct seccomp_notif_resp.
type reply struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

// proceed has the kernel carry out the call as if it had not been intercepted.
var proceed = reply{flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}

// finish ends a call with err, or with success if that is nil.
func finish(err error) reply {
	if err == nil {
		return reply{}
	}
	errno, ok := errors.AsType[unix.Errno](err)
	if !ok {
		errno = unix.EIO
	}
	return reply{errno: -int32(errno)}
}

// proceedUnless ends a call with err, or lets it proceed if that is nil.
func proceedUnless(err error) reply {
	if err != nil {
		return finish(err)
	}
	return proceed
}

// A call is a system call whose thread waits for a reply.
type call struct {
	notification
	listener int
}

func ioctl[T any](fd int, request uintptr, arg *T) error {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg)))
	if errno != 0 {
		return errno
	}
	return nil
}

// receive waits for the next call. It returns nil once no process has the filter.
func receive(listener int) (*call, error) {
	for {
		c := &call{listener: listener}
		err := ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, &c.notification)
		switch {
		case err == nil:
			return c, nil
		case errors.Is(err, unix.EINTR):
		case errors.Is(err, unix.ENOENT): // the caller was interrupted, or was the last
			state := []unix.PollFd{{Fd: int32(listener)}}
			_, _ = unix.Poll(state, 0) // after a failure, the next round asks again
			if state[0].Revents&unix.POLLHUP != 0 {
				return nil, nil
			}
		default:
			return nil, err
		}
	}
}

func (c *call) send(r reply) {
	r.id = c.id
	for errors.Is(ioctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &r), unix.EINTR) {
		// Any other failure means that the caller was killed.
	}
}

// confirm fails if the caller has been killed, since its number may then be another thread's. It must come after all
// that an answer opens or reads by that number, and before anything that the answer changes.
func (c *call) confirm() error {
	for {
		err := ioctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_ID_VALID, &c.id)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// intArg returns an argument that is an int in C.
func (c *call) intArg(n int) int { return int(int32(c.args[n])) }

func (c *call) procDir() string { return "/proc/" + strconv.Itoa(int(c.thread)) }

// read fills buf from the caller's memory as far as that is mapped, and returns the part that it filled.
func (c *call) read(address uint64, buf []byte) []byte {
	if len(buf) == 0 {
		return nil
	}
	local := []unix.Iovec{{Base: &buf[0]}}
	local[0].SetLen(len(buf))
	remote := []unix.RemoteIovec{{Base: uintptr(address), Len: len(buf)}}
	n, err := unix.ProcessVMReadv(int(c.thread), local, remote, 0)
	if err != nil {
		return nil
	}
	return buf[:n]
}

// nameArg reads an argument that is the name of a file or of an attribute. It reports false for one that is too long.
func (c *call) nameArg(n int) (string, bool) {
	var buf [unix.NAME_MAX + 1]byte
	name, _, ok := bytes.Cut(c.read(c.args[n], buf[:]), []byte{0})
	return string(name), ok
}

// write puts a result into the caller's memory.
func (c *call) write(address uint64, data []byte) error {
	memory, err := unix.Open(c.procDir()+"/mem", unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(memory)
	if err := c.confirm(); err != nil {
		return err
	}
	n, err := unix.Pwrite(memory, data, int64(address))
	if err != nil || n < len(data) {
		return unix.EFAULT
	}
	return nil
}

// borrowFD returns a copy of the caller's descriptor, which gives the same access as that and no more.
func (c *call) borrowFD(theirs int) (int, error) {
	status, err := os.ReadFile(c.procDir() + "/status")
	if err != nil {
		return 0, err
	}
	var pid int
	_, rest, _ := bytes.Cut(status, []byte("\nTgid:"))
	if _, err := fmt.Fscan(bytes.NewReader(rest), &pid); err != nil {
		return 0, err
	}
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(process)
	if err := c.confirm(); err != nil {
		return 0, err
	}
	return unix.PidfdGetfd(process, theirs, 0)
}

// replaceFD makes the caller's descriptor theirs a copy of ours.
func (c *call) replaceFD(theirs, ours int) error {
	request := struct { // the kernel's struct seccomp_notif_addfd
		id                                 uint64
		flags, source, target, targetFlags uint32
	}{c.id, unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(ours), uint32(theirs), unix.O_CLOEXEC}
	for {
		err := ioctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &request)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// bytesOf returns the memory of a structure that has the kernel's layout.
func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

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

// finish returns the reply that ends a call with err, or with success if err is nil. The kernel does not carry out the
// call.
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

// proceedUnless returns the reply that ends a call with err, or lets it proceed if err is nil.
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

// ioctl is ioctl(2) with a pointer for its argument.
func ioctl[T any](fd int, request uintptr, arg *T) error {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(arg)))
	if errno != 0 {
		return errno
	}
	return nil
}

// retryIoctl is ioctl, repeated for as long as a signal interrupts it.
func retryIoctl[T any](fd int, request uintptr, arg *T) error {
	for {
		err := ioctl(fd, request, arg)
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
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

// send gives the kernel the reply to c.
func (c *call) send(r reply) {
	r.id = c.id
	_ = retryIoctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &r) // a failure means that the caller was killed
}

// checkAlive fails if the caller has been killed, since its thread id may then belong to another thread. An answer
// must call it after everything that it opens or reads by that id, and before anything that it changes.
func (c *call) checkAlive() error {
	return retryIoctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_ID_VALID, &c.id)
}

// intArg returns an argument that is an int in C.
func (c *call) intArg(n int) int { return int(int32(c.args[n])) }

// procDir returns the directory in /proc of the calling thread.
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
	if c.args[n] == 0 {
		return "", true
	}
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
	if err := c.checkAlive(); err != nil {
		return err
	}
	n, err := unix.Pwrite(memory, data, int64(address))
	if err != nil || n < len(data) {
		return unix.EFAULT
	}
	return nil
}

// openPath opens what one of the caller's descriptors, or AT_FDCWD, refers to, with O_PATH.
func (c *call) openPath(callerFD int) (int, error) {
	link := c.procDir() + "/fd/" + strconv.Itoa(callerFD)
	if callerFD == unix.AT_FDCWD {
		link = c.procDir() + "/cwd"
	}
	fd, err := unix.Open(link, unix.O_PATH|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) {
		return 0, unix.EBADF
	}
	return fd, err
}

// copyFD returns a copy of the caller's descriptor, which gives the same access as the original and no more.
func (c *call) copyFD(callerFD int) (int, error) {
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
	if err := c.checkAlive(); err != nil {
		return 0, err
	}
	return unix.PidfdGetfd(process, callerFD, 0)
}

// replaceFD makes the caller's descriptor callerFD a copy of serverFD.
func (c *call) replaceFD(callerFD, serverFD int) error {
	request := struct { // the kernel's struct seccomp_notif_addfd
		id                                 uint64
		flags, source, target, targetFlags uint32
	}{c.id, unix.SECCOMP_ADDFD_FLAG_SETFD, uint32(serverFD), uint32(callerFD), unix.O_CLOEXEC}
	return retryIoctl(c.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &request)
}

// bytesOf returns the memory of a structure that has the kernel's layout.
func bytesOf[T any](value *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(value)), unsafe.Sizeof(*value))
}

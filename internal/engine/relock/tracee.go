//go:build linux

package relock

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A tracee is a stopped thread that is made to carry out system calls, since only a process itself can take its lock.
type tracee struct {
	pid int
	// registers and blocked are as the thread had them. blocked is its mask of signals.
	registers unix.PtraceRegs
	blocked   uint64
	// overwritten has the memory that has been borrowed, by address.
	overwritten map[uintptr][]byte
}

// belowStack is a distance below the stack pointer at which no program keeps anything.
const belowStack = 256

// seize starts to trace a thread, and blocks its signals. The caller must call release.
func seize(pid int) (*tracee, error) {
	t := &tracee{pid: pid, overwritten: map[uintptr][]byte{}}
	everySignal := ^uint64(0)
	steps := []func() error{
		func() error { return unix.PtraceSeize(pid) },
		t.interrupt,
		func() error { return unix.PtraceSetOptions(pid, unix.PTRACE_O_TRACESYSGOOD|unix.PTRACE_O_EXITKILL) },
		func() error { return unix.PtraceGetRegs(pid, &t.registers) },
		func() error { return t.signalMask(unix.PTRACE_GETSIGMASK, &t.blocked) },
		func() error { return t.signalMask(unix.PTRACE_SETSIGMASK, &everySignal) },
	}
	for _, step := range steps {
		if err := step(); err != nil {
			return nil, err
		}
	}
	return t, nil
}

func (t *tracee) signalMask(request uintptr, mask *uint64) error {
	const size = 8
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, request, uintptr(t.pid), size, uintptr(unsafe.Pointer(mask)), 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func (t *tracee) interrupt() error {
	if err := unix.PtraceInterrupt(t.pid); err != nil {
		return err
	}
	_, err := t.wait()
	return err
}

// wait waits for the next stop, and reports whether that is at the start or the end of a system call.
func (t *tracee) wait() (isAtCall bool, _ error) {
	var status unix.WaitStatus
	_, err := unix.Wait4(t.pid, &status, unix.WALL, nil)
	for errors.Is(err, unix.EINTR) {
		_, err = unix.Wait4(t.pid, &status, unix.WALL, nil)
	}
	if err == nil && !status.Stopped() {
		return false, errors.New("the process has ended")
	}
	return status.StopSignal() == unix.SIGTRAP|0x80, err
}

// advance runs the thread to the next start or end of a system call. On the way it may report its stop once more.
func (t *tracee) advance() error {
	const mostStops = 16
	for range mostStops {
		if err := unix.PtraceSyscall(t.pid, 0); err != nil {
			return err
		}
		if isAtCall, err := t.wait(); err != nil || isAtCall {
			return err
		}
	}
	return errors.New("the process does not reach its system call")
}

// borrow writes to the thread's memory until release.
func (t *tracee) borrow(address uintptr, data []byte) error {
	if t.overwritten[address] == nil {
		before := slices.Clone(data)
		if _, err := unix.PtracePeekData(t.pid, address, before); err != nil {
			return err
		}
		t.overwritten[address] = before
	}
	_, err := unix.PtracePokeData(t.pid, address, data)
	return err
}

// setLock has the thread call fcntl(fd, F_SETLK, request).
func (t *tracee) setLock(fd int, request *unix.Flock_t) error {
	argument := stackPointer(&t.registers) - belowStack
	if err := t.borrow(argument, unsafe.Slice((*byte)(unsafe.Pointer(request)), unsafe.Sizeof(*request))); err != nil {
		return err
	}
	if err := t.borrow(uintptr(t.registers.PC()), systemCallInstruction); err != nil {
		return err
	}
	registers := t.registers
	prepareCall(&registers, unix.SYS_FCNTL, uint64(fd), unix.F_SETLK, uint64(argument))
	if err := unix.PtraceSetRegs(t.pid, &registers); err != nil {
		return err
	}
	for range 2 { // to the call's start, and to its end
		if err := t.advance(); err != nil {
			return err
		}
	}
	if err := unix.PtraceGetRegs(t.pid, &registers); err != nil {
		return err
	}
	if result := resultOfCall(&registers); result < 0 {
		return fmt.Errorf("descriptor %d: %w", fd, unix.Errno(-result))
	}
	return nil
}

// release puts the thread back as it was. The kernel stops it again, and later restarts any call that the stop broke
// off.
func (t *tracee) release() (err error) {
	for address, before := range t.overwritten {
		_, pokeErr := unix.PtracePokeData(t.pid, address, before)
		err = errors.Join(err, pokeErr)
	}
	registersErr := unix.PtraceSetRegs(t.pid, &t.registers)
	maskErr := t.signalMask(unix.PTRACE_SETSIGMASK, &t.blocked)
	if err := errors.Join(err, registersErr, maskErr); err != nil {
		return err // the thread is killed when its tracer ends
	}
	return unix.PtraceDetach(t.pid)
}

//go:build linux

package imagegofer

import (
	"bytes"
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A window is memory that is shared with the kernel, in which the two sides take turns. It starts with whose turn it
// is, and a count. gVisor's package flipcall has the other side. That package is not imported, since its dependencies
// would slow the start of every agent.
type window struct {
	memory      []byte
	turn, count *atomic.Uint32
}

// The values of a window's turn. Any other means that the kernel has shut it.
const (
	kernelsTurn = 0
	gofersTurn  = 1
)

const (
	windowHeader = 16
	// windowSize has room for maxParallel transfers of maxRanges ranges, and is a multiple of any size of page.
	windowSize = 64 << 10

	futexWait, futexWake = 0, 1
)

// newWindow returns a window, and the file that the kernel is to map.
func newWindow() (*window, *os.File, error) {
	fd, err := unix.MemfdCreate("window", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, nil, err
	}
	file := os.NewFile(uintptr(fd), "window")
	sizeErr := file.Truncate(windowSize)
	_, sealErr := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW)
	memory, mapErr := unix.Mmap(fd, 0, windowSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err := errors.Join(sizeErr, sealErr, mapErr); err != nil {
		file.Close()
		return nil, nil, err
	}
	words := (*[2]atomic.Uint32)(unsafe.Pointer(&memory[0]))
	return &window{memory: memory, turn: &words[0], count: &words[1]}, file, nil
}

// A batchHandler does count transfers that message describes. It returns the answer, and how many that has.
type batchHandler func(message *bytes.Reader, count uint32) (answer []byte, answered uint32, _ error)

// serve answers the kernel's batches until it shuts the window.
func (w *window) serve(handle batchHandler) error {
	const greeting = "{}\n"
	if !w.awaitTurn() {
		return nil
	}
	w.answer([]byte(greeting), uint32(len(greeting)))
	for w.awaitTurn() {
		answer, answered, err := handle(bytes.NewReader(w.memory[windowHeader:]), w.count.Load())
		if err != nil {
			return err
		}
		w.answer(answer, answered)
	}
	return nil
}

// awaitTurn reports false if the window has been shut.
func (w *window) awaitTurn() bool {
	for w.turn.Load() == kernelsTurn {
		w.futex(futexWait, kernelsTurn)
	}
	return w.turn.Load() == gofersTurn
}

func (w *window) answer(message []byte, count uint32) {
	copy(w.memory[windowHeader:], message)
	w.count.Store(count)
	w.turn.CompareAndSwap(gofersTurn, kernelsTurn)
	w.futex(futexWake, 1)
}

// futex drops its error, which says only that the turn has changed or that a signal has come.
func (w *window) futex(op, value uintptr) {
	_, _, _ = unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(w.turn)), op, value, 0, 0, 0)
}

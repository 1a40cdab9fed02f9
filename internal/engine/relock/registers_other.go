//go:build linux && !amd64 && !arm64

package relock

import "golang.org/x/sys/unix"

// No engine runs on other processors. With no instruction and no stack, setLock fails.
var systemCallInstruction []byte

func stackPointer(*unix.PtraceRegs) uintptr             { return 0 }
func resultOfCall(*unix.PtraceRegs) int64               { return -int64(unix.ENOSYS) }
func prepareCall(_ *unix.PtraceRegs, _, _, _, _ uint64) {}

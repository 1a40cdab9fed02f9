package relock

import "golang.org/x/sys/unix"

var systemCallInstruction = []byte{0x0f, 0x05} // syscall

func stackPointer(r *unix.PtraceRegs) uintptr { return uintptr(r.Rsp) }
func resultOfCall(r *unix.PtraceRegs) int64   { return int64(r.Rax) }

func prepareCall(r *unix.PtraceRegs, number, first, second, third uint64) {
	r.Rax, r.Rdi, r.Rsi, r.Rdx = number, first, second, third
	r.Orig_rax = ^uint64(0) // so that the kernel does not restart the call that the thread was in
}

package relock

import "golang.org/x/sys/unix"

var systemCallInstruction = []byte{0x01, 0x00, 0x00, 0xd4} // svc #0

func stackPointer(r *unix.PtraceRegs) uintptr { return uintptr(r.Sp) }
func resultOfCall(r *unix.PtraceRegs) int64   { return int64(r.Regs[0]) }

func prepareCall(r *unix.PtraceRegs, number, first, second, third uint64) {
	r.Regs[8], r.Regs[0], r.Regs[1], r.Regs[2] = number, first, second, third
}

//go:build linux

package guest

import (
	"errors"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// Each command gets a tag as its soft RLIMIT_RSS, which kernels ignore and every
// descendant inherits. So a daemon that has left both its parent and its session
// is still found, on every engine, without a cgroup in the guest.

// tagCeiling returns the number from which tags count down, since none can exceed the hard limit.
func tagCeiling() uint64 {
	limit := unix.Rlimit{Max: unix.RLIM_INFINITY}
	_ = unix.Getrlimit(unix.RLIMIT_RSS, &limit) // a failure counts as no limit
	return min(limit.Max, 1<<50)
}

// tagOf returns the tag of a process, or 0 if the process has gone.
func tagOf(pid int) uint64 {
	var limit unix.Rlimit
	if unix.Prlimit(pid, unix.RLIMIT_RSS, nil, &limit) == nil {
		return limit.Cur
	}
	// Prlimit is refused for another user's process.
	limits, _ := os.ReadFile("/proc/" + strconv.Itoa(pid) + "/limits")
	_, rest, _ := strings.Cut(string(limits), "Max resident set")
	soft, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
	tag, _ := strconv.ParseUint(soft, 10, 64)
	return tag
}

// limitCalls are the numbers of the two system calls that set a limit, in one calling convention.
type limitCalls struct{ arch, setrlimit, prlimit uint32 }

// limitCallsByArch has each architecture's own convention, and that of its 32-bit programs.
var limitCallsByArch = map[string][]limitCalls{
	"amd64": {{unix.AUDIT_ARCH_X86_64, 160, 302}, {unix.AUDIT_ARCH_I386, 75, 340}},
	"arm64": {{unix.AUDIT_ARCH_AARCH64, 164, 261}, {unix.AUDIT_ARCH_ARM, 75, 369}},
}

// lockTag keeps the calling thread, and all that it starts, from changing any process's tag.
// The kernel allows that only to a thread that has no_new_privs or CAP_SYS_ADMIN.
func lockTag() error {
	conventions := limitCallsByArch[runtime.GOARCH]
	if conventions == nil {
		return errors.ErrUnsupported
	}
	var program []bpf.Instruction
	for _, calls := range conventions {
		program = append(program, calls.filter()...)
	}
	assembled, err := bpf.Assemble(append(program, bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}))
	if err != nil {
		return err
	}
	filter := make([]unix.SockFilter, len(assembled))
	for i, raw := range assembled {
		filter[i] = unix.SockFilter{Code: raw.Op, Jt: raw.Jt, Jf: raw.Jf, K: raw.K}
	}
	header := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(
		unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(&header)))
	if errno != 0 {
		return errno
	}
	return nil
}

// filter returns the part of a seccomp filter for one calling convention; calls in other conventions fall through.
// A call that sets RLIMIT_RSS succeeds and does nothing, so that `ulimit -m` works: the limit has no effect anyway.
// A call that also asks for the old value cannot be answered by a filter, and is refused.
func (c limitCalls) filter() []bpf.Instruction {
	const (
		// These are offsets in struct seccomp_data. An argument's low half comes first.
		numberAt, archAt, argumentsAt = 0, 4, 16
		// x32 marks the calls of a third convention, which otherwise has those of x86-64.
		x32 = 0x40000000
	)
	load := func(offset uint32) bpf.Instruction { return bpf.LoadAbsolute{Off: offset, Size: 4} }
	low := func(argument uint32) bpf.Instruction { return load(argumentsAt + 8*argument) }
	high := func(argument uint32) bpf.Instruction { return load(argumentsAt + 8*argument + 4) }
	// when runs body if the loaded word passes a test.
	when := func(test bpf.JumpTest, value uint32, body ...bpf.Instruction) []bpf.Instruction {
		return append([]bpf.Instruction{bpf.JumpIf{Cond: test, Val: value, SkipFalse: uint8(len(body))}}, body...)
	}
	// whenSet runs body if an argument is not a null pointer.
	whenSet := func(argument uint32, body ...bpf.Instruction) []bpf.Instruction {
		return slices.Concat(
			[]bpf.Instruction{low(argument)}, when(bpf.JumpNotEqual, 0, body...),
			[]bpf.Instruction{high(argument)}, when(bpf.JumpNotEqual, 0, body...))
	}
	// whenRSS runs body if an argument is RLIMIT_RSS, and allows the call if body does not return.
	whenRSS := func(argument uint32, body ...bpf.Instruction) []bpf.Instruction {
		return slices.Concat(
			[]bpf.Instruction{low(argument)}, when(bpf.JumpEqual, unix.RLIMIT_RSS, body...),
			[]bpf.Instruction{bpf.RetConstant{Val: unix.SECCOMP_RET_ALLOW}})
	}
	succeed := bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO}
	refuse := bpf.RetConstant{Val: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)}

	const newLimit, oldLimit = 2, 3
	change := append(whenSet(oldLimit, refuse), succeed)
	calls := slices.Concat(
		[]bpf.Instruction{load(numberAt), bpf.ALUOpConstant{Op: bpf.ALUOpAnd, Val: ^uint32(x32)}},
		when(bpf.JumpEqual, c.setrlimit, whenRSS(0, succeed)...),
		when(bpf.JumpEqual, c.prlimit, whenRSS(1, whenSet(newLimit, change...)...)...))
	return append([]bpf.Instruction{load(archAt)}, when(bpf.JumpEqual, c.arch, calls...)...)
}

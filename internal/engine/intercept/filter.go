//go:build linux

package intercept

import (
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A rule says which uses of a system call go to the server, and what it does with them.
type rule struct {
	answer func(*handler, *call) reply
	// only, if set, is the part of the filter that picks the uses. Without it, all of them go to the server.
	only []unix.SockFilter
}

// writeFlags are the flags of openat that may change a file.
const writeFlags = unix.O_WRONLY | unix.O_RDWR | unix.O_CREAT | unix.O_TRUNC

// rules has the calls with which the sentry reads owners or changes files, by their numbers.
var rules = map[int32]rule{
	unix.SYS_STATX:        {answer: (*handler).statx},
	unix.SYS_FSTAT:        {answer: (*handler).fstat},
	sysFstatat:            {answer: (*handler).fstatat},
	unix.SYS_FCHOWNAT:     {answer: (*handler).fchownat},
	unix.SYS_UTIMENSAT:    {answer: (*handler).utimensat, only: withPointer(1)},
	unix.SYS_FLISTXATTR:   {answer: (*handler).flistxattr},
	unix.SYS_FGETXATTR:    {answer: (*handler).fgetxattr},
	unix.SYS_FSETXATTR:    {answer: (*handler).fsetxattr},
	unix.SYS_FREMOVEXATTR: {answer: (*handler).fremovexattr},

	unix.SYS_OPENAT:    {answer: (*handler).openat, only: withAnyOf(2, writeFlags)},
	unix.SYS_MKDIRAT:   {answer: (*handler).mkdirat},
	unix.SYS_MKNODAT:   {answer: (*handler).mkdirat},
	unix.SYS_SYMLINKAT: {answer: (*handler).symlinkat},
	unix.SYS_LINKAT:    {answer: (*handler).linkat},
	unix.SYS_RENAMEAT2: {answer: (*handler).renameat2},
	sysRenameat:        {answer: (*handler).renameat},
	unix.SYS_UNLINKAT:  {answer: (*handler).unlinkat},
	unix.SYS_FTRUNCATE: {answer: (*handler).shrink},
	unix.SYS_FCHMOD:    {answer: (*handler).fchmod},
	unix.SYS_PWRITE64:  {answer: (*handler).pwrite},
	unix.SYS_PWRITEV2:  {answer: (*handler).pwritev},
	// The sentry punches a hole each time that it frees memory.
	unix.SYS_FALLOCATE: {answer: (*handler).fallocate, only: withNoneOf(1, unix.FALLOC_FL_PUNCH_HOLE)},
	unix.SYS_FSTATFS:   {answer: (*handler).fstatfs},
}

// These are offsets in the kernel's struct seccomp_data. An argument's low half comes first.
const numberOffset, archOffset, argsOffset = 0, 4, 16

// architectures maps GOARCH to the kernel's number for the architecture.
var architectures = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}

// load returns the BPF instruction that loads 32 bits at an offset in seccomp_data.
func load(offset uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
}

// jump returns the BPF instruction that tests what was loaded against operand, and skips some instructions.
func jump(test uint16, operand uint32, skipIfTrue, skipIfFalse uint8) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: operand, Jt: skipIfTrue, Jf: skipIfFalse}
}

// returnAction returns the BPF instruction that ends the filter with action.
func returnAction(action uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action}
}

// These instructions end the filter: allow lets a call go on, and notify hands it to the server.
var (
	allow  = returnAction(unix.SECCOMP_RET_ALLOW)
	notify = returnAction(unix.SECCOMP_RET_USER_NOTIF)
)

// withAnyOf picks the calls whose argument number arg has any of bits set.
func withAnyOf(arg, bits uint32) []unix.SockFilter {
	return []unix.SockFilter{load(argsOffset + 8*arg), jump(unix.BPF_JSET, bits, 0, 1), notify, allow}
}

// withNoneOf picks the calls whose argument number arg has none of bits set.
func withNoneOf(arg, bits uint32) []unix.SockFilter {
	return []unix.SockFilter{load(argsOffset + 8*arg), jump(unix.BPF_JSET, bits, 0, 1), allow, notify}
}

// withPointer picks the calls whose argument number arg is not NULL.
func withPointer(arg uint32) []unix.SockFilter {
	return []unix.SockFilter{
		load(argsOffset + 8*arg), jump(unix.BPF_JEQ, 0, 0, 3),
		load(argsOffset + 8*arg + 4), jump(unix.BPF_JEQ, 0, 0, 1),
		allow, notify,
	}
}

// program returns the filter for a server, a guard or both. The runtime adds its own, which refuses other
// architectures.
func program(arch uint32, hasServer bool, guard *Guard) []unix.SockFilter {
	filter := []unix.SockFilter{load(archOffset), jump(unix.BPF_JEQ, arch, 1, 0), allow, load(numberOffset)}
	forCall := func(number int32, body ...unix.SockFilter) {
		filter = append(filter, jump(unix.BPF_JEQ, uint32(number), 0, uint8(len(body))))
		filter = append(filter, body...)
	}
	if guard != nil {
		filter = append(filter, guard.program()...)
	}
	for _, number := range slices.Sorted(maps.Keys(rules)) {
		if !hasServer {
			break
		}
		if only := rules[number].only; only != nil {
			forCall(number, only...)
		} else {
			forCall(number, notify)
		}
	}
	// A process can have one listener only, and gVisor wants its own. Told that there are none, it uses ptrace instead.
	forCall(unix.SYS_SECCOMP, load(argsOffset+8), jump(unix.BPF_JSET, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, 0, 1),
		returnAction(unix.SECCOMP_RET_ERRNO|uint32(unix.EINVAL)), allow)
	return append(filter, allow)
}

// installFilter filters the calling thread and what it starts, and returns the listener.
func installFilter(hasServer bool, guard *Guard) (listener int, _ error) {
	arch, ok := architectures[runtime.GOARCH]
	if !ok {
		return 0, fmt.Errorf("system calls cannot be intercepted on %s", runtime.GOARCH)
	}
	filter := program(arch, hasServer, guard)
	prog := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	// Without WAIT_KILLABLE_RECV, a signal could end a call while the server writes its result into the caller's memory.
	// SPEC_ALLOW leaves the choice of processor mitigations to the runtime's own filter.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV |
		unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&prog)))
	if errno != 0 {
		return 0, os.NewSyscallError("seccomp", errno)
	}
	// From Linux 6.6, this has the caller and the server take turns on one processor. A failure only costs speed.
	_ = unix.IoctlSetInt(int(fd), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	return int(fd), nil
}

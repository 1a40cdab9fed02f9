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
	answer func(*Server, *call) reply
	// only, if set, is the part of the filter that picks the uses. Without it, all of them go to the server.
	only []unix.SockFilter
}

const writeFlags = unix.O_WRONLY | unix.O_RDWR | unix.O_CREAT | unix.O_TRUNC

// rules has the calls with which the sentry reads owners or changes files, by their numbers.
var rules = map[int32]rule{
	unix.SYS_STATX:        {answer: (*Server).statx},
	unix.SYS_FCHOWNAT:     {answer: (*Server).fchownat},
	unix.SYS_UTIMENSAT:    {answer: (*Server).utimensat, only: withPointer(1)},
	unix.SYS_FLISTXATTR:   {answer: (*Server).flistxattr},
	unix.SYS_FGETXATTR:    {answer: (*Server).fgetxattr},
	unix.SYS_FSETXATTR:    {answer: (*Server).fsetxattr},
	unix.SYS_FREMOVEXATTR: {answer: (*Server).fremovexattr},

	unix.SYS_OPENAT:    {answer: (*Server).openat, only: withAnyOf(2, writeFlags)},
	unix.SYS_MKDIRAT:   {answer: (*Server).mkdirat},
	unix.SYS_MKNODAT:   {answer: (*Server).mkdirat},
	unix.SYS_SYMLINKAT: {answer: (*Server).symlinkat},
	unix.SYS_LINKAT:    {answer: (*Server).linkat},
	unix.SYS_RENAMEAT2: {answer: (*Server).renameat2},
	unix.SYS_UNLINKAT:  {answer: (*Server).unlinkat},
	unix.SYS_FTRUNCATE: {answer: (*Server).shrink},
	unix.SYS_FCHMOD:    {answer: (*Server).fchmod},
	unix.SYS_PWRITE64:  {answer: (*Server).pwrite},
	unix.SYS_PWRITEV2:  {answer: (*Server).pwritev},
	// The sentry punches a hole each time that it frees memory.
	unix.SYS_FALLOCATE: {answer: (*Server).fallocate, only: withNoneOf(1, unix.FALLOC_FL_PUNCH_HOLE)},
	unix.SYS_FSTATFS:   {answer: (*Server).fstatfs},
}

// These are offsets in the kernel's struct seccomp_data. An argument's low half comes first.
const numberOffset, archOffset, argsOffset = 0, 4, 16

var architectures = map[string]uint32{"amd64": unix.AUDIT_ARCH_X86_64, "arm64": unix.AUDIT_ARCH_AARCH64}

func load(offset uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: offset}
}

func jump(test uint16, operand uint32, skipIfTrue, skipIfFalse uint8) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_JMP | test | unix.BPF_K, K: operand, Jt: skipIfTrue, Jf: skipIfFalse}
}

func verdict(action uint32) unix.SockFilter {
	return unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: action}
}

var allow, notify = verdict(unix.SECCOMP_RET_ALLOW), verdict(unix.SECCOMP_RET_USER_NOTIF)

func withAnyOf(arg, bits uint32) []unix.SockFilter {
	return []unix.SockFilter{load(argsOffset + 8*arg), jump(unix.BPF_JSET, bits, 0, 1), notify, allow}
}

func withNoneOf(arg, bits uint32) []unix.SockFilter {
	return []unix.SockFilter{load(argsOffset + 8*arg), jump(unix.BPF_JSET, bits, 0, 1), allow, notify}
}

func withPointer(arg uint32) []unix.SockFilter {
	return []unix.SockFilter{
		load(argsOffset + 8*arg), jump(unix.BPF_JEQ, 0, 0, 3),
		load(argsOffset + 8*arg + 4), jump(unix.BPF_JEQ, 0, 0, 1),
		allow, notify,
	}
}

// program returns the filter. It confines nothing: the sentry adds its own for that.
func program(arch uint32) []unix.SockFilter {
	filter := []unix.SockFilter{load(archOffset), jump(unix.BPF_JEQ, arch, 1, 0), allow, load(numberOffset)}
	forCall := func(number int32, body ...unix.SockFilter) {
		filter = append(filter, jump(unix.BPF_JEQ, uint32(number), 0, uint8(len(body))))
		filter = append(filter, body...)
	}
	for _, number := range slices.Sorted(maps.Keys(rules)) {
		if only := rules[number].only; only != nil {
			forCall(number, only...)
		} else {
			forCall(number, notify)
		}
	}
	// A process can have one listener only, and gVisor wants its own. Told that there are none, it uses ptrace instead.
	forCall(unix.SYS_SECCOMP, load(argsOffset+8), jump(unix.BPF_JSET, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER, 0, 1),
		verdict(unix.SECCOMP_RET_ERRNO|uint32(unix.EINVAL)), allow)
	return append(filter, allow)
}

// installFilter filters the calling thread and what it starts, and returns the listener.
func installFilter() (listener int, _ error) {
	arch, ok := architectures[runtime.GOARCH]
	if !ok {
		return 0, fmt.Errorf("system calls cannot be intercepted on %s", runtime.GOARCH)
	}
	filter := program(arch)
	prog := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	// Without WAIT_KILLABLE_RECV, a signal could end a call while the server writes its result into the caller's memory.
	// SPEC_ALLOW leaves the choice of processor mitigations to the sentry's own filter.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV |
		unix.SECCOMP_FILTER_FLAG_SPEC_ALLOW
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&prog)))
	if errno != 0 {
		return 0, os.NewSyscallError("seccomp", errno)
	}
	// From Linux 6.6, this has the caller and the server take turns on one processor. It is only quicker.
	_ = unix.IoctlSetInt(int(fd), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
	return int(fd), nil
}

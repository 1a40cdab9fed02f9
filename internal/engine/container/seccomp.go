//go:build linux

package container

import (
	"runtime"
	"slices"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"
)

// FilterSystemCalls gives the spec containerd's default profile, for a guest
// whose calls reach the host's kernel.
func (l *Launch) FilterSystemCalls() {
	filter := seccomp.DefaultProfile(l.Spec)
	l.Spec.Linux.Seccomp = filter
	// No other engine runs 32-bit programs, and each architecture is a filter to compile.
	// With none listed, runc 1.1 would answer calls that are newer than the profile with EPERM, not ENOSYS.
	native := map[string][]specs.Arch{"amd64": {specs.ArchX86_64}, "arm64": {specs.ArchAARCH64}}
	filter.Architectures = native[runtime.GOARCH]

	// No other engine has MPTCP, and CRIU cannot save it. Programs that try it fall back to TCP.
	notMPTCP := specs.LinuxSeccompArg{Index: 2, Op: specs.OpLessThan, Value: unix.IPPROTO_MPTCP}
	for i, rule := range filter.Syscalls {
		if slices.Equal(rule.Names, []string{"socket"}) {
			filter.Syscalls[i].Args = append(filter.Syscalls[i].Args, notMPTCP)
		}
	}

	// The core limit of 1 keeps crashes from the host's handler, which runs as
	// root. Programs that lower it give up if they cannot, so their calls succeed and do nothing.
	removeRules(filter, "setrlimit", "prlimit64")
	is := func(arg uint, value uint64) specs.LinuxSeccompArg {
		return specs.LinuxSeccompArg{Index: arg, Op: specs.OpEqualTo, Value: value}
	}
	for resource := range uint64(unix.RLIMIT_RTTIME + 1) {
		if resource != unix.RLIMIT_CORE {
			filter.Syscalls = append(filter.Syscalls,
				rule("setrlimit", specs.ActAllow, is(0, resource)),
				rule("prlimit64", specs.ActAllow, is(1, resource)))
		}
	}
	filter.Syscalls = append(filter.Syscalls,
		fakeResult("setrlimit", 0, is(0, unix.RLIMIT_CORE)),
		fakeResult("prlimit64", 0, is(1, unix.RLIMIT_CORE), is(3, 0)),
		rule("prlimit64", specs.ActAllow, is(1, unix.RLIMIT_CORE), is(2, 0)))
}

// removeRules takes the named system calls out of every rule of filter.
func removeRules(filter *specs.LinuxSeccomp, names ...string) {
	isRemoved := func(name string) bool { return slices.Contains(names, name) }
	for i := range filter.Syscalls {
		filter.Syscalls[i].Names = slices.DeleteFunc(filter.Syscalls[i].Names, isRemoved)
	}
}

// rule returns a rule that takes action on a system call when all the conditions in args hold.
func rule(name string, action specs.LinuxSeccompAction, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	return specs.LinuxSyscall{Names: []string{name}, Action: action, Args: args}
}

// fakeResult returns a rule that makes a system call do nothing and return errno. An errno of zero is a success.
func fakeResult(name string, errno unix.Errno, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	r := rule(name, specs.ActErrno, args...)
	r.ErrnoRet = new(uint(errno))
	return r
}

//go:build linux

package container

import (
	"runtime"
	"slices"

	"github.com/containerd/containerd/v2/contrib/seccomp"
	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// FilterSystemCalls gives the spec containerd's default profile, for a guest
// whose calls reach the host's kernel.
func (l *Launch) FilterSystemCalls() {
	filter := seccomp.DefaultProfile(l.Spec)
	l.Spec.Linux.Seccomp = filter
	// No other engine runs 32-bit programs, and each architecture is a filter to compile.
	// With none listed, runc 1.1 would answer calls that are newer than the profile with EPERM, not ENOSYS.
	filter.Architectures = map[string][]specs.Arch{"amd64": {specs.ArchX86_64}, "arm64": {specs.ArchAARCH64}}[runtime.GOARCH]

	// No other engine has MPTCP, and CRIU cannot save it. Programs that try it fall back to TCP.
	for i, rule := range filter.Syscalls {
		if slices.Equal(rule.Names, []string{"socket"}) {
			filter.Syscalls[i].Args = append(filter.Syscalls[i].Args, specs.LinuxSeccompArg{Index: 2, Op: specs.OpLessThan, Value: unix.IPPROTO_MPTCP})
		}
	}

	// The core limit of 1 keeps crashes from the host's handler, which runs as
	// root. Programs that lower it give up if they cannot, so they are humoured.
	withdraw(filter, "setrlimit", "prlimit64")
	is := func(arg uint, value uint64) specs.LinuxSeccompArg {
		return specs.LinuxSeccompArg{Index: arg, Op: specs.OpEqualTo, Value: value}
	}
	for resource := range uint64(unix.RLIMIT_RTTIME + 1) {
		if resource != unix.RLIMIT_CORE {
			filter.Syscalls = append(filter.Syscalls, rule("setrlimit", specs.ActAllow, is(0, resource)), rule("prlimit64", specs.ActAllow, is(1, resource)))
		}
	}
	filter.Syscalls = append(filter.Syscalls,
		answer("setrlimit", 0, is(0, unix.RLIMIT_CORE)),
		answer("prlimit64", 0, is(1, unix.RLIMIT_CORE), is(3, 0)),
		rule("prlimit64", specs.ActAllow, is(1, unix.RLIMIT_CORE), is(2, 0)))
}

func withdraw(filter *specs.LinuxSeccomp, names ...string) {
	for i := range filter.Syscalls {
		filter.Syscalls[i].Names = slices.DeleteFunc(filter.Syscalls[i].Names, func(name string) bool { return slices.Contains(names, name) })
	}
}

func rule(name string, action specs.LinuxSeccompAction, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	return specs.LinuxSyscall{Names: []string{name}, Action: action, Args: args}
}

// answer makes a call return errno and do nothing.
func answer(name string, errno unix.Errno, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	r := rule(name, specs.ActErrno, args...)
	r.ErrnoRet = new(uint(errno))
	return r
}

// What a guest writes in a bind belongs to the directory's owner, who may be
// root, and "nosuid" holds only for the guest's own mount. So the guest must be
// unable to make a privileged file.

func hasWritableBind(cfg provider.Config) bool {
	return slices.ContainsFunc(cfg.Binds, func(b provider.Bind) bool { return b.Writable })
}

// A guardedCall is a system call that could leave a privileged file or a device.
type guardedCall struct {
	name string
	// mode is the index of the argument that must have none of the bits in forbidden.
	mode      uint
	forbidden []uint64
	// flags, if not zero, is the index of open's flags; mode counts only when they create.
	flags uint
}

var (
	setID = []uint64{unix.S_ISUID, unix.S_ISGID}
	// Character and block devices both have this bit. A whiteout needs no capability.
	setIDOrDevice = []uint64{unix.S_ISUID, unix.S_ISGID, unix.S_IFCHR}
	creating      = []uint64{unix.O_CREAT, unix.O_TMPFILE &^ unix.O_DIRECTORY}

	guardedCalls = []guardedCall{
		{"chmod", 1, setID, 0}, {"fchmod", 1, setID, 0}, {"fchmodat", 2, setID, 0}, {"fchmodat2", 2, setID, 0},
		{"creat", 1, setID, 0}, {"open", 2, setID, 1}, {"openat", 3, setID, 2},
		{"mknod", 1, setIDOrDevice, 0}, {"mknodat", 2, setIDOrDevice, 0},
		{"renameat2", 4, []uint64{unix.RENAME_WHITEOUT}, 0},
	}
)

func hasBit(arg uint, bit uint64) specs.LinuxSeccompArg {
	return specs.LinuxSeccompArg{Index: arg, Op: specs.OpMaskedEqual, Value: bit, ValueTwo: bit}
}

func hasNone(arg uint, bits []uint64) specs.LinuxSeccompArg {
	condition := specs.LinuxSeccompArg{Index: arg, Op: specs.OpMaskedEqual}
	for _, bit := range bits {
		condition.Value |= bit
	}
	return condition
}

// GuardBinds narrows the spec's seccomp filter, or makes one, if a bind is writable.
func (l *Launch) GuardBinds() {
	if !hasWritableBind(l.Config) {
		return
	}
	filter := l.Spec.Linux.Seccomp
	if filter == nil {
		filter = &specs.LinuxSeccomp{DefaultAction: specs.ActAllow}
		l.Spec.Linux.Seccomp = filter
		// An overlay over the bind would copy setuid files up, and make whiteouts.
		notABind := specs.LinuxSeccompArg{Index: 3, Op: specs.OpNotEqual, Value: unix.MS_BIND}
		filter.Syscalls = append(filter.Syscalls, rule("mount", specs.ActErrno, notABind))
		for _, name := range []string{"fsopen", "fsconfig", "fsmount", "move_mount", "io_uring_setup"} {
			filter.Syscalls = append(filter.Syscalls, rule(name, specs.ActErrno))
		}
	}
	// A filter cannot see openat2's mode. Programs fall back when it is absent.
	withdraw(filter, "openat2")
	filter.Syscalls = append(filter.Syscalls, answer("openat2", unix.ENOSYS))
	for _, call := range guardedCalls {
		withdraw(filter, call.name)
		if filter.DefaultAction == specs.ActAllow {
			filter.Syscalls = append(filter.Syscalls, call.denials()...)
		} else {
			filter.Syscalls = append(filter.Syscalls, call.permissions()...)
		}
	}
}

func (c guardedCall) permissions() []specs.LinuxSyscall {
	rules := []specs.LinuxSyscall{rule(c.name, specs.ActAllow, hasNone(c.mode, c.forbidden))}
	if c.flags != 0 {
		rules = append(rules, rule(c.name, specs.ActAllow, hasNone(c.flags, creating)))
	}
	return rules
}

func (c guardedCall) denials() (rules []specs.LinuxSyscall) {
	for _, bit := range c.forbidden {
		if c.flags == 0 {
			rules = append(rules, rule(c.name, specs.ActErrno, hasBit(c.mode, bit)))
			continue
		}
		for _, flag := range creating {
			rules = append(rules, rule(c.name, specs.ActErrno, hasBit(c.mode, bit), hasBit(c.flags, flag)))
		}
	}
	return rules
}

//go:build linux

package container

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// GuardBinds narrows the spec's seccomp filter, or makes one, if a bind is writable. What a guest writes in a bind
// belongs to the directory's owner, who may be root, and "nosuid" holds only for the guest's own mount. So the guest
// must be unable to make a privileged file.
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
	removeRules(filter, "openat2")
	filter.Syscalls = append(filter.Syscalls, fakeResult("openat2", unix.ENOSYS))
	for _, call := range guardedCalls {
		removeRules(filter, call.name)
		if filter.DefaultAction == specs.ActAllow {
			filter.Syscalls = append(filter.Syscalls, call.denials()...)
		} else {
			filter.Syscalls = append(filter.Syscalls, call.permissions()...)
		}
	}
}

// hasWritableBind reports whether the guest can write to a directory of the host.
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
	// setID, setIDOrDevice and creating are sets of bits in a mode, or in open's flags.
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

// hasBit returns the condition that an argument has bit set.
func hasBit(arg uint, bit uint64) specs.LinuxSeccompArg {
	return specs.LinuxSeccompArg{Index: arg, Op: specs.OpMaskedEqual, Value: bit, ValueTwo: bit}
}

// hasNone returns the condition that an argument has none of bits set.
func hasNone(arg uint, bits []uint64) specs.LinuxSeccompArg {
	condition := specs.LinuxSeccompArg{Index: arg, Op: specs.OpMaskedEqual}
	for _, bit := range bits {
		condition.Value |= bit
	}
	return condition
}

// permissions returns the rules that allow the safe uses of c, for a filter that denies by default.
func (c guardedCall) permissions() []specs.LinuxSyscall {
	rules := []specs.LinuxSyscall{rule(c.name, specs.ActAllow, hasNone(c.mode, c.forbidden))}
	if c.flags != 0 {
		rules = append(rules, rule(c.name, specs.ActAllow, hasNone(c.flags, creating)))
	}
	return rules
}

// denials returns the rules that refuse the unsafe uses of c, for a filter that allows by default.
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

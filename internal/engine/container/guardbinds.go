//go:build linux

package container

import (
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/intercept"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// guardBinds keeps the guest from making a privileged file in a writable bind. See [intercept.Guard]. It must run after
// [Runtime.Adapt].
func (l *Launch) guardBinds() {
	if !hasWritableBind(l.Config) {
		return
	}
	// CRIU restores the guest's filters, and the kernel then refuses each call that the guard would have answered.
	if !l.Plan.ForCRIU {
		l.Plan.Guard = &intercept.Guard{SharesKernel: l.SharesKernel, FirstID: l.Plan.FirstID, IDs: supervisor.IDs}
	}
	if !l.SharesKernel {
		return // gVisor passes no file capability on to the host
	}
	caps := l.Spec.Process.Capabilities
	for _, set := range []*[]string{&caps.Bounding, &caps.Permitted, &caps.Effective} {
		*set = slices.DeleteFunc(slices.Clone(*set), func(name string) bool { return name == "CAP_SETFCAP" })
	}
	filter := l.Spec.Linux.Seccomp
	// A filter cannot see openat2's mode. Programs fall back when it is absent.
	removeRules(filter, "openat2")
	filter.Syscalls = append(filter.Syscalls, fakeResult("openat2", unix.ENOSYS))
	for _, call := range guardedCalls {
		removeRules(filter, call.name)
		filter.Syscalls = append(filter.Syscalls, call.permissions()...)
	}
}

// socketRules returns the agent's part in keeping a guest from the host's sockets, or nil if it has none.
func (l *Launch) socketRules() *wire.SocketRules {
	rules := new(wire.SocketRules)
	for _, bind := range l.Config.Binds {
		if bind.Sockets {
			rules.Allowed = append(rules.Allowed, bind.Guest)
		}
	}
	if !l.Plan.CoverSockets || len(rules.Allowed) == len(l.Config.Binds) {
		return nil // there is nothing to hide
	}
	if l.Config.Resume != nil {
		return nil // CRIU drops the rules, and new ones would cut new commands off from the restored ones' sockets
	}
	return rules
}

// hasWritableBind reports whether the guest can write to a directory of the host.
func hasWritableBind(cfg provider.Config) bool {
	return slices.ContainsFunc(cfg.Binds, func(b provider.Bind) bool { return b.Writable })
}

// A guardedCall is a system call that could create a privileged file or a device, and that the guard does not answer.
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
		{"creat", 1, setID, 0}, {"open", 2, setID, 1}, {"openat", 3, setID, 2},
		{"mknod", 1, setIDOrDevice, 0}, {"mknodat", 2, setIDOrDevice, 0},
		{"renameat2", 4, []uint64{unix.RENAME_WHITEOUT}, 0},
	}
)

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

//go:build linux

package container

import (
	"context"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/opencontainers/runtime-spec/specs-go"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/fileops"
	"github.com/sandbox/sandbox/provider"
)

// What a guest writes in a bind belongs to the directory's owner, who may be
// root, and "nosuid" holds only for the guest's own mount. So the guest must be
// unable to make a privileged file, or to alter one.

func hasWritableBind(cfg provider.Config) bool {
	return slices.ContainsFunc(cfg.Binds, func(b provider.Bind) bool { return b.Writable })
}

func checkBinds(ctx context.Context, binds []provider.Bind) error {
	for _, bind := range binds {
		if err := checkVisible(bind.Host); err != nil {
			return err
		}
		info, err := os.Stat(bind.Host)
		if err != nil {
			return err
		}
		if uid, gid := fileops.Owner(info); bind.Writable && (uid == 0 || gid == 0) {
			if err := refusePrivileged(ctx, bind.Host); err != nil {
				return err
			}
		}
	}
	return nil
}

// refusePrivileged is needed because a write through mmap keeps a setuid bit.
func refusePrivileged(ctx context.Context, dir string) error {
	return filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() {
			return ctx.Err() // what we cannot read, the guest cannot either
		}
		info, err := entry.Info()
		if err != nil || info.Mode()&(0o111|fs.ModeSetuid|fs.ModeSetgid) == 0 {
			return ctx.Err()
		}
		if size, _ := unix.Lgetxattr(path, "security.capability", nil); size > 0 || info.Mode()&(fs.ModeSetuid|fs.ModeSetgid) != 0 {
			return &provider.Obstacle{
				Reason: fmt.Sprintf("%q is setuid, setgid or has capabilities, and a guest could rewrite it", path),
				Remedy: "remove it, or bind the directory read-only",
			}
		}
		return ctx.Err()
	})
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
	}
	for i := range filter.Syscalls {
		filter.Syscalls[i].Names = slices.DeleteFunc(filter.Syscalls[i].Names, func(name string) bool {
			return name == "openat2" || slices.ContainsFunc(guardedCalls, func(c guardedCall) bool { return c.name == name })
		})
	}
	// A filter cannot see openat2's mode. Programs fall back when it is absent.
	filter.Syscalls = append(filter.Syscalls, specs.LinuxSyscall{Names: []string{"openat2"}, Action: specs.ActErrno, ErrnoRet: new(uint(unix.ENOSYS))})
	for _, call := range guardedCalls {
		if filter.DefaultAction == specs.ActAllow {
			filter.Syscalls = append(filter.Syscalls, call.denials()...)
		} else {
			filter.Syscalls = append(filter.Syscalls, call.permissions()...)
		}
	}
}

func (c guardedCall) rule(action specs.LinuxSeccompAction, args ...specs.LinuxSeccompArg) specs.LinuxSyscall {
	return specs.LinuxSyscall{Names: []string{c.name}, Action: action, Args: args}
}

func (c guardedCall) permissions() []specs.LinuxSyscall {
	rules := []specs.LinuxSyscall{c.rule(specs.ActAllow, hasNone(c.mode, c.forbidden))}
	if c.flags != 0 {
		rules = append(rules, c.rule(specs.ActAllow, hasNone(c.flags, creating)))
	}
	return rules
}

func (c guardedCall) denials() (rules []specs.LinuxSyscall) {
	for _, bit := range c.forbidden {
		if c.flags == 0 {
			rules = append(rules, c.rule(specs.ActErrno, hasBit(c.mode, bit)))
			continue
		}
		for _, flag := range creating {
			rules = append(rules, c.rule(specs.ActErrno, hasBit(c.mode, bit), hasBit(c.flags, flag)))
		}
	}
	return rules
}

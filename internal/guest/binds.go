//go:build linux

package guest

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// These came with version 9 of Landlock, in Linux 7.1.
const (
	landlockWithSockets = 9
	landlockResolveUnix = 1 << 16
)

// keepFromHostSockets lets commands connect only to the Unix sockets that commands serve, and to those under the paths
// in allowed. The host has covered the sockets that were in the binds at the start, and this is for later ones. It does
// nothing on a kernel that is too old, or where setuid programs are allowed. It must run on the forking thread.
func keepFromHostSockets(allowed []string) error {
	version, _, errno := unix.Syscall(unix.SYS_LANDLOCK_CREATE_RULESET, 0, 0, unix.LANDLOCK_CREATE_RULESET_VERSION)
	noNewPrivileges, _ := unix.PrctlRetInt(unix.PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0) // a failure counts as no
	if errno != 0 || version < landlockWithSockets || noNewPrivileges != 1 {
		return nil
	}
	// Any ruleset forbids moving a file to another directory, unless it has a rule that allows that.
	attr := unix.LandlockRulesetAttr{Handled_access_fs: landlockResolveUnix | unix.LANDLOCK_ACCESS_FS_REFER}
	ruleset, _, errno := unix.Syscall(
		unix.SYS_LANDLOCK_CREATE_RULESET, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr), 0)
	if errno != 0 {
		return os.NewSyscallError("landlock_create_ruleset", errno)
	}
	defer unix.Close(int(ruleset))
	if err := allowBeneath(ruleset, "/", unix.LANDLOCK_ACCESS_FS_REFER); err != nil {
		return err
	}
	for _, name := range allowed {
		if err := allowBeneath(ruleset, name, landlockResolveUnix); err != nil {
			return err
		}
	}
	if _, _, errno := unix.Syscall(unix.SYS_LANDLOCK_RESTRICT_SELF, ruleset, 0, 0); errno != 0 {
		return os.NewSyscallError("landlock_restrict_self", errno)
	}
	return nil
}

// allowBeneath adds a rule to a Landlock ruleset.
func allowBeneath(ruleset uintptr, name string, access uint64) error {
	fd, err := unix.Open(name, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: name, Err: err}
	}
	defer unix.Close(fd)
	rule := unix.LandlockPathBeneathAttr{Allowed_access: access, Parent_fd: int32(fd)}
	_, _, errno := unix.Syscall6(
		unix.SYS_LANDLOCK_ADD_RULE, ruleset, unix.LANDLOCK_RULE_PATH_BENEATH, uintptr(unsafe.Pointer(&rule)), 0, 0, 0)
	if errno != 0 {
		return os.NewSyscallError("landlock_add_rule", errno)
	}
	return nil
}

// noteBinds records which filesystem each bind is, before any command can put another at its path.
func (a *agent) noteBinds(binds []string) error {
	for _, bind := range binds {
		var stat unix.Stat_t
		if err := unix.Stat(bind, &stat); err != nil {
			return &os.PathError{Op: "stat", Path: bind, Err: err}
		}
		a.bindDevices.Store(bind, stat.Dev)
	}
	return nil
}

// Announce tells the workload's watchers that the host has changed some files in a bind. The names are relative to the
// bind. It is for gVisor, whose inotify knows only what the guest does.
//
// The agent asks to make each file setuid. On the host a bind is read-only or has a guard against that, so nothing
// changes. gVisor takes no notice of the refusal, and reports a change of attributes.
func (a *agent) Announce(ctx context.Context, bind string, names []string) error {
	return a.barrier.run(ctx, func() error {
		top, err := openWritableCopy(bind)
		if err != nil {
			return fmt.Errorf("announce changes in %s: %w", bind, err)
		}
		defer unix.Close(top)
		var stat unix.Stat_t
		if err := unix.Fstat(top, &stat); err != nil {
			return err
		}
		if device, _ := a.bindDevices.Load(bind); device != stat.Dev {
			return fmt.Errorf("the guest has moved the bind at %s", bind) // anywhere else, the files would become setuid
		}
		for _, name := range names {
			// A file that has gone, or a link, is announced by its directory.
			for !announce(top, name) && name != "." {
				name = path.Dir(name)
			}
		}
		return nil
	})
}

// openWritableCopy returns a private copy of the mount at bind, which gVisor takes for writable. On the host it is as
// it was.
func openWritableCopy(bind string) (int, error) {
	info, err := os.Stat(bind)
	if err != nil {
		return 0, err
	}
	at := "/dev/.sandbox-" + rand.Text()
	if info.IsDir() {
		err = os.Mkdir(at, 0o700)
	} else {
		err = os.WriteFile(at, nil, 0o600)
	}
	if err != nil {
		return 0, err
	}
	defer os.Remove(at)
	if err := unix.Mount(bind, at, "", unix.MS_BIND, ""); err != nil {
		return 0, err
	}
	defer unix.Unmount(at, unix.MNT_DETACH) //nolint:errcheck // the copy allows nothing that the bind does not
	if err := unix.Mount("", at, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID|unix.MS_NODEV, ""); err != nil {
		return 0, err
	}
	return unix.Open(at, unix.O_PATH|unix.O_CLOEXEC, 0)
}

// announce makes gVisor report a change to the file that name is below top, and reports whether there is such a file.
func announce(top int, name string) bool {
	fd := top
	if name != "." && !filepath.IsLocal(name) {
		return false
	}
	for element := range strings.SplitSeq(path.Clean(name), "/") { // not every release of gVisor has openat2
		if element == "." {
			break
		}
		var err error
		if fd, err = unix.Openat(fd, element, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err != nil {
			return false
		}
		defer unix.Close(fd)
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return false
	}
	kind := stat.Mode & unix.S_IFMT
	if kind != unix.S_IFREG && kind != unix.S_IFDIR {
		return false
	}
	return unix.Chmod(fmt.Sprint("/proc/self/fd/", fd), stat.Mode&^unix.S_IFMT|unix.S_ISUID) == nil
}

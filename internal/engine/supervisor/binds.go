//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/sys/passwd"
	"github.com/sandbox/sandbox/provider"
)

// BindSource is where the runtime finds the plan's ith bind.
func BindSource(i int) string { return fmt.Sprint(Stage, "/bind", i) }

func (s *stage) mountBinds() error {
	if len(s.Binds) == 0 {
		return nil
	}
	guest, err := passwd.LookUp(s.User, openInGuest)
	if err != nil || guest.Uid >= IDs || guest.Gid >= IDs {
		guest = &user.ExecUser{} // the agent will refuse the user, with a better error
	}
	for i, b := range s.Binds {
		if err := s.mountBind(b, BindSource(i), guest); err != nil {
			return err
		}
	}
	return nil
}

// mountBind shows the files of the directory's owner as those of the guest's user.
func (s *stage) mountBind(b provider.Bind, target string, guest *user.ExecUser) error {
	opts := bindOptions{attributes: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV}
	if !b.Writable {
		opts.attributes |= unix.MOUNT_ATTR_RDONLY
	}
	if s.FirstID == 0 {
		opts.recursive = true // without privilege, what a mount covers may not be uncovered
		return bind(b.Host, target, opts)
	}
	// Another guest may be swapping the path, so it is looked up once.
	dir, err := openPath(b.Host)
	if err != nil {
		return err
	}
	defer dir.Close()
	var owner unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &owner); err != nil {
		return &os.PathError{Op: "stat", Path: b.Host, Err: err}
	}
	if b.Writable && (owner.Uid == 0 || owner.Gid == 0) {
		if err := refusePrivileged(dir); err != nil {
			return err
		}
	}
	shift, err := userNamespace(s.bindIDs(int(owner.Uid), guest.Uid), s.bindIDs(int(owner.Gid), guest.Gid))
	if err != nil {
		return err
	}
	defer shift.Close()
	opts.shift = shift
	if err := bindFile(dir, target, opts); b.Writable || !errors.Is(err, errCannotShift) {
		return err
	}
	opts.shift = nil // the guest can still read what everybody may
	return bindFile(dir, target, opts)
}

// bindIDs also gives the guest's root an id on the disk, its own unprivileged
// one, since gVisor creates each file as root before it gives it away.
func (s *stage) bindIDs(owner, guest int) []syscall.SysProcIDMap {
	ids := idRange(owner, s.FirstID+guest, 1)
	if guest != 0 {
		ids = append(ids, idRange(s.FirstID, s.FirstID, 1)...)
	}
	return ids
}

func openInGuest(name string) (*os.File, error) {
	root, err := os.Open(Rootfs)
	if err != nil {
		return nil, err
	}
	defer root.Close()
	fd, err := unix.Openat2(int(root.Fd()), name, &unix.OpenHow{
		Flags: unix.O_RDONLY | unix.O_NONBLOCK | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT,
	})
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

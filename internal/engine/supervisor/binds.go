//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"

	"github.com/moby/sys/user"
	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/passwd"
	"github.com/sandbox/sandbox/provider"
)

// BindSource returns the path at which the runtime finds the plan's ith bind.
func BindSource(i int) string { return fmt.Sprint(Stage, "/bind", i) }

// mountBinds mounts each of the plan's Binds at its [BindSource]. The root filesystem must be mounted, since the
// guest's user is looked up there.
func (s *supervisor) mountBinds() error {
	if len(s.Binds) == 0 {
		return nil
	}
	guestUser, err := passwd.LookUp(s.User, openInGuest)
	if err != nil || guestUser.Uid >= IDs || guestUser.Gid >= IDs {
		guestUser = &user.ExecUser{} // the agent will refuse the user, with a better error
	}
	for i, b := range s.Binds {
		if err := s.mountBind(b, BindSource(i), guestUser); err != nil {
			return err
		}
		if owner := (tree.Owner{UID: uint32(guestUser.Uid), GID: uint32(guestUser.Gid)}); s.OwnerMarks && owner.UID != 0 {
			if err := s.interceptor.AddBind(BindSource(i), owner); err != nil {
				return err
			}
		}
	}
	return nil
}

// mountBind mounts b at target, without its sockets if the plan says so.
func (s *supervisor) mountBind(b provider.Bind, target string, guestUser *user.ExecUser) error {
	// Another guest may be swapping the path, so it is looked up once.
	source, err := openPath(b.Host)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := s.bindAsUser(source, b, target, guestUser); err != nil || !s.CoverSockets || b.Sockets {
		return err
	}
	if info, err := source.Stat(); err != nil || info.Mode().Type() == fs.ModeSocket {
		return fmt.Errorf("%s is no longer a directory or a regular file", b.Host)
	}
	if err := s.coverSockets(source, target); err != nil {
		return fmt.Errorf("hide the sockets in %s: %w", b.Host, err)
	}
	return nil
}

// bindAsUser mounts dir, which is the Host of b, at target. With root it maps ids, so that the files of the directory's
// owner appear to belong to guestUser.
func (s *supervisor) bindAsUser(dir *os.File, b provider.Bind, target string, guestUser *user.ExecUser) error {
	opts := bindOptions{attributes: unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV}
	if !b.Writable {
		opts.attributes |= unix.MOUNT_ATTR_RDONLY
	}
	if s.FirstID == 0 {
		opts.recursive = true // without root, the kernel refuses a bind that would uncover what a submount hides
		return bindFile(dir, target, opts)
	}
	var owner unix.Stat_t
	if err := unix.Fstat(int(dir.Fd()), &owner); err != nil {
		return &os.PathError{Op: "stat", Path: b.Host, Err: err}
	}
	if b.Writable && (owner.Uid == 0 || owner.Gid == 0) {
		if err := checkNoPrivilegedFiles(dir, 0); err != nil {
			return err
		}
	}
	uids := s.bindIDMap(int(owner.Uid), guestUser.Uid)
	gids := s.bindIDMap(int(owner.Gid), guestUser.Gid)
	idMap, err := newUserNamespace(uids, gids)
	if err != nil {
		return err
	}
	defer idMap.Close()
	opts.idMap = idMap
	err = bindFile(dir, target, opts)
	if b.Writable || !errors.Is(err, errCannotIDMap) {
		return err
	}
	opts.idMap = nil // the guest can still read what everybody may
	return bindFile(dir, target, opts)
}

// bindIDMap maps the id of a bind's owner to the host's id for the guest's user. It also gives the guest's root an id
// on the disk, its own unprivileged one, since gVisor creates each file as root and then changes the owner.
func (s *supervisor) bindIDMap(owner, guestID int) []syscall.SysProcIDMap {
	ids := idRange(owner, s.FirstID+guestID, 1)
	if guestID != 0 {
		ids = append(ids, idRange(s.FirstID, s.FirstID, 1)...)
	}
	return ids
}

// openInGuest opens a file of the guest's root filesystem. No link can lead out of that root, and a FIFO does not
// block.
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

//go:build linux

package intercept

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
)

// Without root, the host's user is the guest's root, and no mount can map it to another. So the server shows that
// user's files in a bind as the sandbox's user's. It leaves no marks there, since those files are the host's.

// bindOwners is what a server knows of the binds.
type bindOwners struct {
	owner tree.Owner
	// tops are the files that are bound, and mounts the kernel's ids of the sentry's mounts of them and in them.
	tops   map[identity]bool
	mounts map[uint64]bool
}

// AddBind has the server show the files in the bind at path as owner's. All binds have the same owner.
func (s *Server) AddBind(path string, owner tree.Owner) error {
	var stat unix.Statx_t
	if err := unix.Statx(unix.AT_FDCWD, path, 0, statMask, &stat); err != nil {
		return &os.PathError{Op: "stat", Path: path, Err: err}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.binds == nil {
		s.binds = &bindOwners{owner: owner, tops: map[identity]bool{}, mounts: map[uint64]bool{}}
	}
	s.binds.tops[identityOf(&stat)] = true
	return nil
}

// openInBind is openAt for a file in a bind. It returns nil for any other.
func (h *handler) openInBind(c *call) *file {
	name, ok := c.nameArg(1)
	if h.binds == nil || !ok {
		return nil
	}
	f, err := h.openAnyFD(c, c.intArg(0))
	if err != nil {
		return nil
	}
	if !h.binds.tops[identityOf(&f.stat)] && !h.binds.mounts[f.stat.Mnt_id] {
		f.close()
		return nil
	}
	h.binds.noteMount(f)
	if name == "" {
		return f
	}
	defer f.close()
	child, err := h.openChild(f, name)
	if err != nil {
		return nil
	}
	h.binds.noteMount(child)
	return child
}

// noteMount remembers that the mount of f is a bind, or is in one.
func (b *bindOwners) noteMount(f *file) {
	if len(b.mounts) < maxMounts {
		b.mounts[f.stat.Mnt_id] = true
	}
}

// statInBind is stat for a file that is on no overlay.
func (h *handler) statInBind(c *call, write statWriter) reply {
	f := h.openInBind(c)
	if f == nil {
		return proceed
	}
	defer f.close()
	if f.stat.Uid == 0 {
		f.stat.Uid = h.binds.owner.UID
	}
	if f.stat.Gid == 0 {
		f.stat.Gid = h.binds.owner.GID
	}
	return finish(write(c, &f.stat))
}

// chownInBind is fchownat for a file that is on no overlay. The sentry gives each new file to its maker, and in a bind
// the sandbox's user already seems to have it.
func (h *handler) chownInBind(c *call) reply {
	f := h.openInBind(c)
	if f == nil {
		return proceed
	}
	defer f.close()
	keeps := func(arg int, id uint32) bool { return c.intArg(arg) == -1 || uint32(c.args[arg]) == id }
	if keeps(2, h.binds.owner.UID) && keeps(3, h.binds.owner.GID) && f.stat.Uid == 0 {
		return finish(nil)
	}
	return proceed
}

//go:build linux

package intercept

import (
	"bytes"
	"errors"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/store/tree"
)

// hasAttributes reports whether Linux lets the file have user attributes.
func (f *file) hasAttributes() bool { return f.is(unix.S_IFREG) || f.is(unix.S_IFDIR) }

// owner returns the owner that the guest is to see, and whether that comes from a mark.
func (f *file) owner() (_ tree.Owner, isMarked bool, _ error) {
	var owner tree.Owner
	if f.hasAttributes() {
		var value [32]byte
		n, err := unix.Getxattr(f.path(), tree.OwnerAttribute, value[:])
		switch {
		case err == nil:
			owner, isMarked = tree.OwnerFromValue(value[:n])
		case errors.Is(err, unix.ENODATA), errors.Is(err, unix.ENOTSUP), errors.Is(err, unix.ERANGE):
		case errors.Is(err, unix.EACCES): // the file is one of the host's own, which have no marks
		default:
			return owner, false, err
		}
	} else {
		owner, isMarked = tree.OwnerFromAccessTime(timeOf(f.stat.Atime))
	}
	if !isMarked {
		owner = tree.Owner{UID: f.stat.Uid, GID: f.stat.Gid}
	}
	return owner, isMarked, nil
}

// setOwner marks the file with owner: in an attribute if the file can have one, and otherwise in its access time.
func (f *file) setOwner(owner tree.Owner) error {
	if f.hasAttributes() {
		return unix.Setxattr(f.path(), tree.OwnerAttribute, owner.Value(), 0)
	}
	accessed, err := unix.TimeToTimespec(owner.AccessTime())
	if err != nil {
		return err
	}
	return f.setTimes(accessed, omitTime)
}

// omitTime tells setTimes to leave a time as it is.
var omitTime = unix.Timespec{Nsec: unix.UTIME_OMIT}

// setTimes sets the file's access and modification times.
func (f *file) setTimes(accessed, modified unix.Timespec) error {
	return unix.UtimesNanoAt(unix.AT_FDCWD, f.path(), []unix.Timespec{accessed, modified}, 0)
}

// setTimesOf gives f the times that model had when it was opened. Like any change, that copies f up.
func (f *file) setTimesOf(model *file) error {
	accessed, modified := model.stat.Atime, model.stat.Mtime
	return f.setTimes(
		unix.Timespec{Sec: accessed.Sec, Nsec: int64(accessed.Nsec)},
		unix.Timespec{Sec: modified.Sec, Nsec: int64(modified.Nsec)})
}

// A statWriter gives the caller a file's status, in the form of the call that asked for it.
type statWriter func(*call, *unix.Statx_t) error

// statx answers statx(dir, path, flags, mask, result).
func (h *handler) statx(c *call) reply {
	return h.stat(c, func(c *call, stat *unix.Statx_t) error { return c.write(c.args[4], bytesOf(stat)) })
}

// stat answers a call for the status of a file that has a mark, that the server has copied, or that is in a bind.
func (h *handler) stat(c *call, write statWriter) reply {
	f, err := h.openAt(c, 0)
	if errors.Is(err, errNotOnOverlay) {
		return h.statInBind(c, write)
	}
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if !h.Rootless { // openAt has noted the mount, which is all that is needed
		return proceed
	}
	owner, isMarked, err := f.owner()
	original, isCopy := h.copies[upperFileOf(f)]
	if err != nil || !isMarked && !isCopy {
		return proceedUnless(err)
	}
	result := f.stat
	if isCopy { // the sentry knows the file by the device and inode of the original
		result.Dev_major = unix.Major(original.device)
		result.Dev_minor = unix.Minor(original.device)
		result.Ino = original.inode
	}
	result.Uid = owner.UID
	result.Gid = owner.GID
	if !f.hasAttributes() {
		result.Atime = result.Mtime
	}
	return finish(write(c, &result))
}

// fchownat answers fchownat(dir, path, uid, gid, flags).
func (h *handler) fchownat(c *call) reply {
	f, err := h.openAt(c, 0)
	if errors.Is(err, errNotOnOverlay) {
		return h.chownInBind(c)
	}
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if err := h.prepareChange(c, f); err != nil || !h.Rootless {
		return proceedUnless(err)
	}
	owner, isMarked, err := f.owner()
	if err != nil {
		return finish(err)
	}
	if c.intArg(2) != -1 {
		owner.UID = uint32(c.args[2])
	}
	if c.intArg(3) != -1 {
		owner.GID = uint32(c.args[3])
	}
	if owner.GID > tree.MaxMarkedGID {
		return finish(unix.EINVAL)
	}
	if !isMarked && owner == (tree.Owner{}) {
		return proceed
	}
	if err := c.checkAlive(); err != nil {
		return finish(err)
	}
	if f.stat.Mode&(unix.S_ISUID|unix.S_ISGID) != 0 {
		// The kernel clears these bits as it would for a change of owner.
		if err := unix.Fchownat(f.fd, "", -1, -1, unix.AT_EMPTY_PATH); err != nil {
			return finish(err)
		}
	}
	return finish(f.setOwner(owner))
}

// utimensat answers utimensat(dir, path, times, flags). It leaves alone an access time that is, or could be, a mark.
func (h *handler) utimensat(c *call) reply {
	f, err := h.openAt(c, 0)
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	if err := h.prepareChange(c, f); err != nil || !h.Rootless || f.hasAttributes() {
		return proceedUnless(err)
	}
	times := [2]unix.Timespec{1: {Nsec: unix.UTIME_NOW}}
	raw := bytesOf(&times)
	if c.args[2] != 0 && len(c.read(c.args[2], raw)) < len(raw) {
		return finish(unix.EFAULT)
	}
	if err := c.checkAlive(); err != nil {
		return finish(err)
	}
	return finish(f.setTimes(omitTime, times[1]))
}

// isAboutMark reports whether a call on an extended attribute is about the mark.
func isAboutMark(c *call) bool {
	name, _ := c.nameArg(1)
	return name == tree.OwnerAttribute
}

// fgetxattr answers fgetxattr(fd, name, value, size).
func (*handler) fgetxattr(c *call) reply {
	if isAboutMark(c) {
		return finish(unix.ENODATA)
	}
	return proceed
}

// fsetxattr answers fsetxattr(fd, name, value, size, flags).
func (h *handler) fsetxattr(c *call) reply {
	if isAboutMark(c) {
		return finish(unix.EPERM)
	}
	return h.change(c, c.intArg(0), int64(min(c.args[3], maxAttributeSize)))
}

// fremovexattr answers fremovexattr(fd, name).
func (h *handler) fremovexattr(c *call) reply {
	if isAboutMark(c) {
		return finish(unix.ENODATA)
	}
	return h.change(c, c.intArg(0), 0)
}

// maxAttributeSize is the kernel's bound on a value, and on a list of names.
const maxAttributeSize = 64 << 10

// flistxattr answers flistxattr(fd, list, size) without the mark, so that a program that copies attributes can.
func (h *handler) flistxattr(c *call) reply {
	if !h.Rootless {
		return proceed
	}
	f, err := h.openFD(c, c.intArg(0))
	if err != nil {
		return replyToOpenError(err)
	}
	defer f.close()
	size, err := unix.Listxattr(f.path(), nil)
	if err != nil || size == 0 {
		return finish(err)
	}
	all := make([]byte, min(2*size, maxAttributeSize)) // room for an attribute that is being set meanwhile
	size, err = unix.Listxattr(f.path(), all)
	if err != nil {
		return finish(err)
	}
	var list []byte
	for name := range bytes.SplitAfterSeq(all[:size], []byte{0}) {
		if string(name) != tree.OwnerAttribute+"\x00" {
			list = append(list, name...)
		}
	}
	switch room := c.args[2]; {
	case room == 0 || len(list) == 0:
	case room < uint64(len(list)):
		return finish(unix.ERANGE)
	default:
		if err := c.write(c.args[1], list); err != nil {
			return finish(err)
		}
	}
	return reply{value: int64(len(list))}
}

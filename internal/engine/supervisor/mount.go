//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// errCannotIDMap is the error of a bind with an idMap, on a filesystem that has no support for that.
var errCannotIDMap = errors.New(
	"the filesystem does not support id-mapped mounts; move the directory to ext4, XFS, Btrfs or tmpfs")

// mount is mount(2), with an error that names the target.
func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", kind, target, err)
	}
	return nil
}

// bindOptions say how a bind mount is made.
type bindOptions struct {
	// attributes are the MOUNT_ATTR flags to set.
	attributes uint64
	// recursive includes the mounts below the source.
	recursive bool
	// idMap, if set, is the user namespace through which the owners of files are mapped.
	idMap *os.File
}

// bind mounts source, a path without links, on a target that it creates.
func bind(source, target string, opts bindOptions) error {
	file, err := openPath(source)
	if err != nil {
		return err
	}
	defer file.Close()
	return bindFile(file, target, opts)
}

// openPath opens path with O_PATH, and fails if any part of it is a symbolic link.
func openPath(path string) (*os.File, error) { return openPathAt(unix.AT_FDCWD, path) }

// openPathAt is openPath for a path relative to the descriptor dir.
func openPathAt(dir int, path string) (*os.File, error) {
	how := &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(dir, path, how)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

// bindFile mounts the open file or directory source on a target that it creates.
func bindFile(source *os.File, target string, opts bindOptions) (err error) {
	defer func() {
		if err != nil {
			err = &os.PathError{Op: "mount", Path: source.Name(), Err: err}
		}
	}()
	flags := uint(unix.AT_EMPTY_PATH)
	if opts.recursive {
		flags |= unix.AT_RECURSIVE
	}
	tree, err := unix.OpenTree(int(source.Fd()), "", flags|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(tree)
	attr := &unix.MountAttr{Attr_set: opts.attributes, Propagation: unix.MS_PRIVATE}
	if opts.idMap != nil {
		attr.Attr_set |= unix.MOUNT_ATTR_IDMAP
		attr.Userns_fd = uint64(opts.idMap.Fd())
	}
	if err := unix.MountSetattr(tree, "", flags, attr); err != nil {
		if opts.idMap != nil && (errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM)) {
			return errCannotIDMap
		}
		return err
	}
	info, err := source.Stat()
	if err != nil {
		return err
	}
	if info.IsDir() {
		err = os.Mkdir(target, 0o755)
	} else {
		err = os.WriteFile(target, nil, 0o644)
	}
	if err != nil {
		return err
	}
	return unix.MoveMount(tree, "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
}

// idRange maps count ids, from onDisk upward, to the ids from shown upward.
func idRange(onDisk, shown, count int) []syscall.SysProcIDMap {
	return []syscall.SysProcIDMap{{ContainerID: onDisk, HostID: shown, Size: count}}
}

// newUserNamespace returns a user namespace for an id-mapped mount. Only a new process can have a new namespace, so it
// starts a child and kills it. The child keeps the namespace until it is reaped, which reapMu puts off.
func newUserNamespace(uids, gids []syscall.SysProcIDMap) (*os.File, error) {
	reapMu.Lock()
	defer reapMu.Unlock()
	sys := &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER, UidMappings: uids, GidMappings: gids}
	pid, err := syscall.ForkExec("/proc/self/exe", []string{"sandbox-agent"}, &syscall.ProcAttr{Sys: sys})
	if err != nil {
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", pid))
	_ = unix.Kill(pid, unix.SIGKILL) // the child is reaped with the runtime's orphans
	return namespace, err
}

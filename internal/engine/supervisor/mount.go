//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

var errCannotShift = errors.New("its filesystem does not support id-mapped mounts; move it to ext4, XFS, Btrfs or tmpfs")

func mount(source, target, kind string, flags uintptr, options string) error {
	if err := unix.Mount(source, target, kind, flags, options); err != nil {
		return fmt.Errorf("mount %s on %s: %w", kind, target, err)
	}
	return nil
}

type bindOptions struct {
	attributes uint64
	recursive  bool
	// shift, if set, is the user namespace that maps the owners.
	shift *os.File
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

func openPath(path string) (*os.File, error) { return openPathAt(unix.AT_FDCWD, path) }

func openPathAt(dir int, path string) (*os.File, error) {
	fd, err := unix.Openat2(dir, path, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), nil
}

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
	if opts.shift != nil {
		attr.Attr_set, attr.Userns_fd = attr.Attr_set|unix.MOUNT_ATTR_IDMAP, uint64(opts.shift.Fd())
	}
	if err := unix.MountSetattr(tree, "", flags, attr); err != nil {
		if opts.shift != nil && (errors.Is(err, unix.EINVAL) || errors.Is(err, unix.EPERM)) {
			return errCannotShift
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

// idRange maps ids on a disk to those that the kernel is to see.
func idRange(onDisk, shown, count int) []syscall.SysProcIDMap {
	return []syscall.SysProcIDMap{{ContainerID: onDisk, HostID: shown, Size: count}}
}

// userNamespace makes one for an id-mapped mount. Only a new process can have a
// new one, and a process keeps it until it is reaped, so any short one will do.
func userNamespace(uids, gids []syscall.SysProcIDMap) (*os.File, error) {
	reaping.Lock()
	defer reaping.Unlock()
	pid, err := syscall.ForkExec("/proc/self/exe", []string{"sandbox-agent"}, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{
		Cloneflags: unix.CLONE_NEWUSER, UidMappings: uids, GidMappings: gids,
	}})
	if err != nil {
		return nil, fmt.Errorf("create a user namespace: %w", err)
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/user", pid))
	_ = unix.Kill(pid, unix.SIGKILL) // it is reaped with the runtime's orphans
	return namespace, err
}

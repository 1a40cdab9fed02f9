//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/provider"
)

// SocketCover is the name, in the stage, of the empty file that is mounted over the host's sockets in a bind.
const SocketCover = "socket-cover"

// maxSockets is how many sockets one bind may hold.
const maxSockets = 1024

// coverSockets mounts [SocketCover] over each socket that a program serves in the bind b, which is mounted at target.
// Even a read-only mount lets a guest on the host's kernel connect.
func (s *supervisor) coverSockets(b provider.Bind, target string) error {
	top, err := openPath(target)
	if err != nil {
		return err
	}
	defer top.Close()
	covered := 0
	return filepath.WalkDir(target, func(path string, entry fs.DirEntry, err error) error {
		if errors.Is(err, fs.ErrPermission) {
			return nil // the guest cannot list the directory either
		}
		if err != nil || entry.Type() != fs.ModeSocket {
			return ignoreRemoved(err)
		}
		name, _ := filepath.Rel(target, path)          // the walk stays below target
		socket, err := openPathAt(int(top.Fd()), name) // which fails if the bind has itself become a socket
		if err != nil {
			return ignoreRemoved(err)
		}
		defer socket.Close()
		if !isServed(socket) {
			return nil // so that the guest can remove what an earlier server of its own has left
		}
		covered++
		switch {
		case s.ForCRIU:
			return fmt.Errorf("saved memory cannot resume while a program of the host serves the socket %q; "+
				"stop that program, or resume the files alone", filepath.Join(b.Host, name))
		case covered > maxSockets:
			return fmt.Errorf("%q holds more than %d sockets; bind a directory in it", b.Host, maxSockets)
		}
		return ignoreRemoved(coverFile(socket))
	})
}

// isServed reports whether a program has a socket bound to the open file. A server does not notice the question, since
// no datagram is sent, and the kernel turns a datagram socket away from any other kind.
func isServed(socket *os.File) bool {
	probe, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return true
	}
	defer unix.Close(probe)
	err = unix.Connect(probe, &unix.SockaddrUnix{Name: fmt.Sprint("/proc/self/fd/", socket.Fd())})
	return !errors.Is(err, unix.ECONNREFUSED)
}

// coverFile mounts [SocketCover] over an open file.
func coverFile(file *os.File) error {
	if err := unix.Mknod(SocketCover, unix.S_IFREG, 0); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	cover, err := unix.OpenTree(unix.AT_FDCWD, SocketCover, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return err
	}
	defer unix.Close(cover)
	if err := unix.MountSetattr(cover, "", unix.AT_EMPTY_PATH, &unix.MountAttr{Attr_set: readOnly}); err != nil {
		return err
	}
	const byDescriptors = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	return os.NewSyscallError("cover a socket", unix.MoveMount(cover, "", int(file.Fd()), "", byDescriptors))
}

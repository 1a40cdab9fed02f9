//go:build linux

package supervisor

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"golang.org/x/sys/unix"
)

// SocketCover is the name, in the stage, of the empty file that is mounted over the host's sockets in a bind.
const SocketCover = "socket-cover"

const (
	// maxSockets is how many sockets one bind may hold.
	maxSockets = 1024
	// maxSocketDepth is how deep sockets are looked for. A socket's path has at most 108 bytes.
	maxSocketDepth = 128
)

// A socketSearch finds the sockets that programs serve in one bind.
type socketSearch struct {
	// onSocket is given the socket as the guest would reach it.
	onSocket func(socket *os.File) error
	found    int
}

// coverSockets mounts [SocketCover] over each socket that a program serves in the host's directory source, which is
// bound at target. Even a read-only mount lets a guest on the host's kernel connect.
func (s *supervisor) coverSockets(source *os.File, target string) error {
	shown, err := openPath(target)
	if err != nil {
		return err
	}
	defer shown.Close()
	// Through an id map, not even root can list a directory of another user's that the guest could still pass through.
	listed := shown
	if s.FirstID != 0 {
		const flags = unix.AT_EMPTY_PATH | unix.OPEN_TREE_CLONE | unix.OPEN_TREE_CLOEXEC
		unmapped, err := unix.OpenTree(int(source.Fd()), "", flags)
		if err != nil {
			return err
		}
		listed = os.NewFile(uintptr(unmapped), target)
		defer listed.Close()
	}
	search := &socketSearch{onSocket: coverFile}
	if s.ForCRIU {
		search.onSocket = func(socket *os.File) error {
			return fmt.Errorf("saved memory cannot resume while a program of the host serves the socket %q there; "+
				"stop that program, or resume the files alone", socket.Name())
		}
	}
	return search.searchDir(listed, shown, 0)
}

// searchDir searches one directory, and those below it. listed and shown are the same directory, opened with O_PATH: as
// the supervisor can read it, and as the guest sees it.
func (q *socketSearch) searchDir(listed, shown *os.File, depth int) error {
	dir, err := os.OpenFile(fmt.Sprint("/proc/self/fd/", listed.Fd()), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return ignoreUnreachable(err)
	}
	defer dir.Close()
	for {
		entries, err := dir.ReadDir(1024)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return ignoreUnreachable(err)
		}
		for _, entry := range entries {
			if entry.Type() != fs.ModeSocket && (!entry.IsDir() || depth == maxSocketDepth) {
				continue
			}
			if err := q.searchEntry(listed, shown, entry, depth); ignoreUnreachable(err) != nil {
				return err
			}
		}
	}
}

// searchEntry is searchDir's work for one socket or directory.
func (q *socketSearch) searchEntry(listedDir, shownDir *os.File, entry fs.DirEntry, depth int) error {
	listed, err := openPathAt(int(listedDir.Fd()), entry.Name())
	if err != nil {
		return err
	}
	defer listed.Close()
	shown, err := openPathAt(int(shownDir.Fd()), entry.Name())
	if err != nil {
		return err
	}
	defer shown.Close()
	if entry.IsDir() {
		return q.searchDir(listed, shown, depth+1)
	}
	if !isServed(listed) {
		return nil // so that the guest can remove what an earlier server of its own has left
	}
	q.found++
	if q.found > maxSockets {
		return fmt.Errorf("there are more than %d; bind a directory further down", maxSockets)
	}
	return q.onSocket(shown)
}

// ignoreUnreachable returns err, unless it says that a name is no directory, has changed, or may not be entered.
func ignoreUnreachable(err error) error {
	for _, errno := range []unix.Errno{unix.ENOENT, unix.ENOTDIR, unix.ELOOP, unix.EACCES} {
		if errors.Is(err, errno) {
			return nil
		}
	}
	return err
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

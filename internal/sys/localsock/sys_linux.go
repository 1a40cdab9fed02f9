package localsock

import (
	"cmp"
	"fmt"
	"net"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// shorten returns another name for path, which is valid until release is called. A socket's address is limited to about
// a hundred bytes.
func shorten(path string) (short string, release func(), _ error) {
	dir, err := unix.Open(filepath.Dir(path), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return "", nil, &os.PathError{Op: "open", Path: filepath.Dir(path), Err: err}
	}
	return fmt.Sprintf("/proc/self/fd/%d/%s", dir, filepath.Base(path)), func() { unix.Close(dir) }, nil
}

// Peer returns the ids of the process at the other end of conn, as this process's namespaces have them.
func Peer(conn *net.UnixConn) (peer *unix.Ucred, err error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return nil, err
	}
	controlErr := raw.Control(func(fd uintptr) {
		peer, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED)
	})
	return peer, cmp.Or(controlErr, err)
}

func isSameUser(conn *net.UnixConn) bool {
	peer, err := Peer(conn)
	return err == nil && int(peer.Uid) == os.Geteuid()
}

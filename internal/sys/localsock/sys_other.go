//go:build !linux

package localsock

import "net"

// shorten has no other name for path on this system.
func shorten(path string) (short string, release func(), _ error) { return path, func() {}, nil }

// isSameUser relies on the socket's directory, which no other user can enter.
func isSameUser(*net.UnixConn) bool { return true }

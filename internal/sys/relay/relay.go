// Package relay copies data between connections in both directions, and provides connections in memory.
package relay

import (
	"io"
	"sync"
)

// Join copies between a and b in both directions until both have ended, and closes a and b. The end of one
// direction is passed on as a half close; an error ends the other direction too.
func Join(a, b io.ReadWriteCloser) {
	defer a.Close()
	defer b.Close()
	pass := func(to, from io.ReadWriteCloser) {
		_, err := Copy(to, from)
		Finish(to, err)
		if err != nil {
			from.Close()
		}
	}
	var other sync.WaitGroup
	other.Go(func() { pass(a, b) })
	pass(b, a)
	other.Wait()
}

// Finish ends a copy to conn: with a half close, unless the copy failed.
func Finish(conn io.Closer, err error) {
	if err != nil || CloseWrite(conn) != nil {
		conn.Close()
	}
}

// CloseWrite closes a connection for writing, or altogether if it does not support a half close.
func CloseWrite(conn io.Closer) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

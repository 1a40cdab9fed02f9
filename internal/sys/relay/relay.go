// Package relay joins connections.
package relay

import (
	"io"
	"sync"
)

// Join copies both ways until both have ended, and closes both. The end of one
// direction is passed on as a half close; an error ends the other one too.
func Join(a, b io.ReadWriteCloser) {
	defer a.Close()
	defer b.Close()
	pass := func(to, from io.ReadWriteCloser) {
		_, err := io.Copy(to, from)
		if Finish(to, err); err != nil {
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

// CloseWrite closes a connection for writing, or altogether if it has no halves.
func CloseWrite(conn io.Closer) error {
	if half, ok := conn.(interface{ CloseWrite() error }); ok {
		return half.CloseWrite()
	}
	return conn.Close()
}

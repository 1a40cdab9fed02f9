// Package relay joins two connections.
package relay

import (
	"io"
	"sync"
)

// Join copies both ways until both have ended, and closes both. The end of one
// direction is passed on as a half close; an error ends the other one too.
func Join(a, b io.ReadWriteCloser) {
	closeBoth := func() {
		a.Close()
		b.Close()
	}
	defer closeBoth()
	pass := func(to, from io.ReadWriteCloser) {
		_, err := io.Copy(to, from)
		half, canHalfClose := to.(interface{ CloseWrite() error })
		if err != nil || !canHalfClose || half.CloseWrite() != nil {
			closeBoth()
		}
	}
	var other sync.WaitGroup
	other.Go(func() { pass(a, b) })
	pass(b, a)
	other.Wait()
}

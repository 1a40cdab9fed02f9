//go:build linux

package intercept

import (
	"fmt"

	"golang.org/x/sys/unix"
)

// Attach intercepts the calls of the calling thread, and of all that it starts, for a server and a guard. Either may be
// nil; they share one filter, since a process can have only one that hands calls over. The goroutine must be locked to
// the thread, and must end without unlocking it.
func Attach(server *Server, guard *Guard) error {
	listener, err := installFilter(server != nil, guard)
	if err != nil {
		return fmt.Errorf("intercept the runtime's system calls: %w", err)
	}
	go serve(listener, server, guard)
	return nil
}

// serve answers the calls that arrive on listener, until no process has the filter. If it fails, the kernel refuses
// those calls from then on.
func serve(listener int, server *Server, guard *Guard) {
	defer unix.Close(listener)
	for {
		c, err := receive(listener)
		if err != nil && server != nil {
			server.fail(fmt.Errorf("receive the runtime's system calls: %w", err))
		}
		if c == nil {
			return
		}
		result := proceed
		if guard != nil {
			result = guard.answer(c)
		}
		if result == proceed && server != nil {
			server.answer(c)
		} else {
			c.send(result)
		}
	}
}

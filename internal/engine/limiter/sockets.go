//go:build linux

package limiter

import (
	"encoding/binary"
	"fmt"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// These are from linux/unix_diag.h.
const (
	unixDiagRequestSize = 24
	unixDiagMessageSize = 16
	showQueueLengths    = 0x10
	queueLengths        = 4
)

// unixSockets measures the data that waits in a network namespace's Unix sockets. The kernel bounds the data of TCP
// and UDP for the whole host, but that of Unix sockets only for each socket.
type unixSockets struct {
	// diag is a socket of sock_diag(7), or -1 if the kernel has none.
	diag   int
	buffer []byte
}

// openUnixSockets moves its thread into the network namespace of pid, and opens a sock_diag socket there.
func openUnixSockets(pid int) (*unixSockets, error) {
	namespace, err := os.Open(procPath(pid, "ns/net"))
	if err != nil {
		return nil, err
	}
	defer namespace.Close()
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET); err != nil {
		return nil, fmt.Errorf("enter the guest's network namespace: %w", err)
	}
	diag, err := unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_SOCK_DIAG)
	if err != nil {
		diag = -1
	}
	return &unixSockets{diag: diag, buffer: make([]byte, 32<<10)}, nil
}

// measure returns the bytes in all the sockets, and how many sockets there are.
func (s *unixSockets) measure() (bytes, count int64) {
	order := binary.NativeEndian
	request := make([]byte, unix.NLMSG_HDRLEN+unixDiagRequestSize)
	order.PutUint32(request, uint32(len(request)))
	order.PutUint16(request[4:], unix.SOCK_DIAG_BY_FAMILY)
	order.PutUint16(request[6:], unix.NLM_F_REQUEST|unix.NLM_F_DUMP)
	body := request[unix.NLMSG_HDRLEN:]
	body[0] = unix.AF_UNIX
	order.PutUint32(body[4:], ^uint32(0)) // in every state
	order.PutUint32(body[12:], showQueueLengths)
	if _, err := unix.Write(s.diag, request); err != nil {
		return 0, 0
	}
	// Data is on its sender's account until it is read. Once the sender is closed, only its receiver shows it.
	var received, sent int64
	for {
		n, _ := unix.Read(s.diag, s.buffer)
		messages, _ := syscall.ParseNetlinkMessage(s.buffer[:max(n, 0)])
		for _, message := range messages {
			if message.Header.Type != unix.SOCK_DIAG_BY_FAMILY { // the end of the list, or an error
				return max(received, sent), count
			}
			in, out := parseQueues(message.Data)
			received += in
			sent += out
			count++
		}
		if len(messages) == 0 {
			return max(received, sent), count
		}
	}
}

// parseQueues finds the lengths of a socket's queues among the attributes of its message.
func parseQueues(message []byte) (received, sent int64) {
	const state, listening, attributeSize = 2, 10, 12
	if len(message) < unixDiagMessageSize || message[state] == listening { // a listener counts connections
		return 0, 0
	}
	order := binary.NativeEndian
	for rest := message[unixDiagMessageSize:]; len(rest) >= attributeSize; {
		if order.Uint16(rest[2:]) == queueLengths {
			return int64(order.Uint32(rest[4:])), int64(order.Uint32(rest[8:]))
		}
		aligned := (int(order.Uint16(rest)) + 3) &^ 3
		rest = rest[min(max(aligned, 4), len(rest)):]
	}
	return 0, 0
}

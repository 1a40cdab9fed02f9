//go:build linux

package netcap

import (
	"encoding/binary"
	"slices"

	"golang.org/x/sys/unix"
)

// openNetlink returns a routing socket, for netlinkRequest.
func openNetlink() (int, error) {
	return unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
}

// attribute returns a routing attribute with a value of four bytes, as a part for netlinkRequest.
func attribute[T uint32 | [4]byte](kind uint16, value T) any {
	return struct {
		unix.RtAttr
		Value T
	}{unix.RtAttr{Len: unix.SizeofRtAttr + 4, Type: kind}, value}
}

// nested returns a routing attribute whose value is made of parts of fixed size, as a part for netlinkRequest.
func nested(kind uint16, parts ...any) []byte {
	var value []byte
	for _, part := range parts {
		value, _ = binary.Append(value, binary.NativeEndian, part) // that fails only for a size that is not fixed
	}
	head := binary.NativeEndian.AppendUint16(nil, uint16(unix.SizeofRtAttr+len(value)))
	head = binary.NativeEndian.AppendUint16(head, kind)
	padding := make([]byte, -len(value)&(unix.RTA_ALIGNTO-1))
	return slices.Concat(head, value, padding)
}

// netlinkRequest sends one message, which is made of parts of fixed size, and waits for the kernel to acknowledge it.
func netlinkRequest(fd int, kind, flags uint16, parts ...any) error {
	head := unix.NlMsghdr{Len: unix.SizeofNlMsghdr, Type: kind, Flags: flags | unix.NLM_F_REQUEST | unix.NLM_F_ACK}
	for _, part := range parts {
		head.Len += uint32(binary.Size(part))
	}
	var message []byte
	for _, part := range append([]any{head}, parts...) {
		var err error
		if message, err = binary.Append(message, binary.NativeEndian, part); err != nil {
			return err
		}
	}
	if err := unix.Sendto(fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err != nil {
		return err
	}
	reply := make([]byte, 4096)
	if _, err := unix.Read(fd, reply); err != nil {
		return err
	}
	// After its header, an acknowledgement has zero or a negated errno.
	if code := int32(binary.NativeEndian.Uint32(reply[unix.SizeofNlMsghdr:])); code != 0 {
		return unix.Errno(-code)
	}
	return nil
}

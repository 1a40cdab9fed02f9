//go:build linux

package netcap

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"
)

func openNetlink() (int, error) {
	return unix.Socket(unix.AF_NETLINK, unix.SOCK_RAW|unix.SOCK_CLOEXEC, unix.NETLINK_ROUTE)
}

func attribute[T uint32 | [4]byte](kind uint16, value T) any {
	return struct {
		unix.RtAttr
		Value T
	}{unix.RtAttr{Len: unix.SizeofRtAttr + 4, Type: kind}, value}
}

func ask(fd int, what string, kind, flags uint16, parts ...any) (err error) {
	head := unix.NlMsghdr{Len: unix.SizeofNlMsghdr, Type: kind, Flags: flags | unix.NLM_F_REQUEST | unix.NLM_F_ACK}
	for _, part := range parts {
		head.Len += uint32(binary.Size(part))
	}
	var message []byte
	for _, part := range append([]any{head}, parts...) {
		if message, err = binary.Append(message, binary.NativeEndian, part); err != nil {
			return err
		}
	}
	reply := make([]byte, 4096)
	if err = unix.Sendto(fd, message, 0, &unix.SockaddrNetlink{Family: unix.AF_NETLINK}); err == nil {
		_, err = unix.Read(fd, reply)
	}
	if code := int32(binary.NativeEndian.Uint32(reply[unix.SizeofNlMsghdr:])); err == nil && code != 0 {
		err = unix.Errno(-code)
	}
	if err != nil {
		return fmt.Errorf("%s: %w", what, err)
	}
	return nil
}

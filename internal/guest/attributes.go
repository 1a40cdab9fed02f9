//go:build linux

package guest

import (
	"context"
	"strings"

	"golang.org/x/sys/unix"
)

// maxAttributeBytes bounds the total size of the extended attributes that are read from one file.
const maxAttributeBytes = 64 << 10

// Attributes returns a file's extended attributes in the "user." namespace. It leaves out any that cannot be read.
func (u userFS) Attributes(name string) map[string]string {
	attributes, _ := queryAs(u.user, func() (map[string]string, error) { return readUserAttributes(name), nil })
	return attributes
}

func readUserAttributes(name string) map[string]string {
	if size, _ := unix.Listxattr(name, nil); size <= 0 { // most files have none, and need no buffer
		return nil
	}
	buf := make([]byte, maxAttributeBytes)
	size, err := unix.Listxattr(name, buf)
	if err != nil {
		return nil
	}
	var attributes map[string]string
	room := len(buf)
	for attribute := range strings.SplitSeq(string(buf[:size]), "\x00") {
		if !strings.HasPrefix(attribute, "user.") || room <= len(attribute) {
			continue
		}
		n, err := unix.Getxattr(name, attribute, buf[:room-len(attribute)])
		if err != nil {
			continue
		}
		if attributes == nil {
			attributes = map[string]string{}
		}
		attributes[attribute] = string(buf[:n])
		room -= len(attribute) + n
	}
	return attributes
}

// SetAttribute implements [provider.AttributeSetter].
func (f files) SetAttribute(_ context.Context, name, attribute, value string) error {
	return f.FS.(userFS).change(func() error { return unix.Setxattr(f.Abs(name), attribute, []byte(value), 0) })
}

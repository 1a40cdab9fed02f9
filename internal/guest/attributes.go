//go:build linux

package guest

import (
	"context"
	"strings"

	"golang.org/x/sys/unix"
)

const maxAttributeBytes = 64 << 10

func (u userFS) Attributes(name string) (all map[string]string) {
	_ = u.user.do(func() error { // those that cannot be read are left out
		if size, err := unix.Listxattr(name, nil); size <= 0 {
			return err
		}
		buf := make([]byte, maxAttributeBytes)
		size, err := unix.Listxattr(name, buf)
		for attribute := range strings.SplitSeq(string(buf[:max(size, 0)]), "\x00") {
			if !strings.HasPrefix(attribute, "user.") || len(buf) <= len(attribute) {
				continue
			}
			if n, err := unix.Getxattr(name, attribute, buf[len(attribute):]); err == nil {
				if all == nil {
					all = map[string]string{}
				}
				all[attribute], buf = string(buf[len(attribute):][:n]), buf[len(attribute)+n:]
			}
		}
		return err
	})
	return all
}

func (f files) SetAttribute(_ context.Context, name, attribute, value string) error {
	return f.FS.(userFS).change(func() error { return unix.Setxattr(f.Abs(name), attribute, []byte(value), 0) })
}

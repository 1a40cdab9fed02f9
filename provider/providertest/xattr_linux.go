package providertest

import "golang.org/x/sys/unix"

func hasCapabilities(path string) bool {
	size, _ := unix.Lgetxattr(path, "security.capability", nil)
	return size > 0
}

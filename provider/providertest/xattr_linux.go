package providertest

import "golang.org/x/sys/unix"

// hasCapabilities reports whether a host file has file capabilities.
func hasCapabilities(path string) bool {
	size, _ := unix.Lgetxattr(path, "security.capability", nil)
	return size > 0
}

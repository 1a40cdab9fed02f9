//go:build !linux

package hostfs

// IsInMemory reports false, since this system has no way to tell.
func IsInMemory(string) bool { return false }

//go:build !linux

package hostfs

// IsInMemory is false here, where there is no way to tell.
func IsInMemory(string) bool { return false }

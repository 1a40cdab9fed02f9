//go:build unix && !linux

package wasm

// preferHugePages does nothing on this system.
func preferHugePages([]byte) {}

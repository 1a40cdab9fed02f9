//go:build unix

package wasm

import (
	"syscall"
	"time"
)

// processorTime returns how long this process has computed, which a busy host does not lengthen.
func processorTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage) // Getrusage fails only for a bad argument
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

//go:build unix

// Package background starts a process that runs on after its parent and its terminal have gone.
package background

import (
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// Attributes returns those of such a process.
func Attributes() *syscall.SysProcAttr { return &syscall.SysProcAttr{Setsid: true} }

// ReleaseStreams lets the readers of this process's standard output and error see their ends.
func ReleaseStreams() error {
	nothing, err := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer nothing.Close()
	// If they were only closed, the next two files would take their numbers.
	if err := unix.Dup2(int(nothing.Fd()), unix.Stdout); err != nil {
		return err
	}
	return unix.Dup2(int(nothing.Fd()), unix.Stderr)
}

package background

import (
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/windows"
)

// Attributes returns those of such a process.
func Attributes() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{CreationFlags: windows.CREATE_NO_WINDOW | windows.CREATE_NEW_PROCESS_GROUP}
}

// ReleaseStreams lets the readers of this process's standard output and error see their ends.
func ReleaseStreams() error { return errors.Join(os.Stdout.Close(), os.Stderr.Close()) }

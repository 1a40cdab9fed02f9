//go:build linux

// Sandbox-agent is the first process of every Linux sandbox, and supervises
// the runtime from outside. The library starts it; nobody else needs to.
//
// Build it without cgo, since it must run in an image that has no C library:
//
//	CGO_ENABLED=0 go install github.com/sandbox/sandbox/cmd/sandbox-agent
package main

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/guest/pod"
	"github.com/sandbox/sandbox/internal/guest/vmboot"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "sandbox-agent:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	switch {
	case len(args) == 0 && os.Getenv(supervisor.HookVariable) != "":
		return supervisor.Hook()
	case len(args) == 0:
	case args[0] == "serve":
		return serve()
	case args[0] == "supervise":
		return supervisor.Run()
	case args[0] == "pod":
		return pod.Run(args[1:])
	case args[0] == "boot":
		cfg, err := vmboot.Parse(args[1:])
		if err != nil {
			return err
		}
		return vmboot.Run(cfg)
	}
	return errors.New("this program is started by the sandbox library")
}

func serve() error {
	if os.Getpid() != 1 {
		return errors.New("refusing to serve outside a sandbox")
	}
	in, inErr := pollable(0)
	out, outErr := pollable(1)
	if err := errors.Join(inErr, outErr); err != nil {
		return err
	}
	return guest.Serve(struct {
		io.Reader
		io.Writer
	}{in, out}, guest.Options{})
}

// pollable keeps a blocked read or write from holding a thread. It takes a new
// descriptor, since package os may have given the old one to the poller already.
func pollable(fd uintptr) (*os.File, error) {
	duplicate, err := unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		err = unix.SetNonblock(duplicate, true)
	}
	return os.NewFile(uintptr(duplicate), "host"), err
}

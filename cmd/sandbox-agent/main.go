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
	"syscall"

	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/supervisor"
)

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "sandbox-agent:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 1 {
		switch args[0] {
		case "serve":
			return serve()
		case "supervise":
			return supervisor.Run()
		}
	}
	return errors.New("this program is started by the sandbox library")
}

func serve() error {
	if os.Getpid() != 1 {
		return errors.New("refusing to serve outside a sandbox")
	}
	// Without this each blocked read would hold a thread.
	if err := errors.Join(syscall.SetNonblock(0, true), syscall.SetNonblock(1, true)); err != nil {
		return err
	}
	return guest.Serve(struct {
		io.Reader
		io.Writer
	}{os.NewFile(0, "host"), os.NewFile(1, "host")})
}

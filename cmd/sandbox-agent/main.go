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
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/engine/imagegofer"
	"github.com/sandbox/sandbox/internal/engine/supervisor"
	"github.com/sandbox/sandbox/internal/guest"
	"github.com/sandbox/sandbox/internal/guest/nested"
	"github.com/sandbox/sandbox/internal/guest/pod"
	"github.com/sandbox/sandbox/internal/guest/vmboot"
	"github.com/sandbox/sandbox/internal/proto/bootconfig"
	"github.com/sandbox/sandbox/internal/proto/stub"
)

var errNoRole = errors.New("this program is started by the sandbox library")

func main() {
	role := run
	if filepath.Base(os.Args[0]) == nested.RuntimeName {
		role = nested.RunRuntime
	}
	if err := role(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "sandbox-agent:", err)
		os.Exit(1)
	}
}

// run chooses the program's role from its first argument.
func run(args []string) error {
	if os.Args[0] == imagegofer.Role { // runsc chooses the arguments
		return imagegofer.Run(supervisor.Memory)
	}
	if len(args) == 0 {
		if os.Getenv(supervisor.HookVariable) != "" {
			return supervisor.Hook()
		}
		return errNoRole
	}
	switch args[0] {
	case "serve":
		return serve(guest.Options{})
	case stub.ServeContainers:
		return serve(guest.Options{Containers: true})
	case supervisor.Role:
		return supervisor.Run()
	case supervisor.UnshareRole:
		return supervisor.Unshare(args[len(args)-1])
	case supervisor.RelockRole:
		return supervisor.Relock()
	case "pod":
		return pod.Run(args[1:])
	case "boot":
		cfg, err := bootconfig.Parse(args[1:])
		if err != nil {
			return err
		}
		return vmboot.Run(cfg)
	}
	return errNoRole
}

// serve runs the agent of a container, which talks to the host over standard input and output.
func serve(opts guest.Options) error {
	if os.Getpid() != 1 {
		return errors.New("refusing to serve outside a sandbox")
	}
	conn, err := guest.StandardStream()
	if err != nil {
		return err
	}
	return guest.Serve(conn, opts)
}

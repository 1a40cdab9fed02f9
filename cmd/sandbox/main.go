// Sandbox runs a command that nobody has read. It is a thin client of the
// library; `sandbox help` lists what it can do.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/printable"
)

// These follow timeout(1) and the shell.
const (
	exitTimedOut      = 124
	exitFailed        = 125
	exitNotExecutable = 126
	exitNotFound      = 127
)

// An exitStatus ends the program without a message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func main() { os.Exit(execute()) }

func execute() int {
	root := &cobra.Command{
		Use: "sandbox", Short: "Run code that nobody has read", Version: version(),
		SilenceUsage: true, SilenceErrors: true,
	}
	root.AddCommand(runCommand(), doctorCommand(), snapshotCommand(), auditCommand(), listCommand(), removeCommand(), collectCommand())
	root.AddCommand(serveCommand(), mcpCommand())
	err := root.ExecuteContext(context.Background())
	if status, ok := errors.AsType[exitStatus](err); ok || err == nil {
		return int(status)
	}
	fmt.Fprintln(os.Stderr, "sandbox:", printable.Lines(err.Error()))
	switch {
	case errors.Is(err, sandbox.ErrCommandNotFound):
		return exitNotFound
	case errors.Is(err, sandbox.ErrNotExecutable):
		return exitNotExecutable
	}
	return exitFailed
}

func version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}

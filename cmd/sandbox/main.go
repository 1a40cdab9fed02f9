// Sandbox runs a command that nobody has read. It is a thin client of the
// library; `sandbox help` lists what it can do.
//
// Each subcommand has a function that returns its [cobra.Command]. A type whose name ends in Flags is a group
// of flags that subcommands share. To tell is to print a message for the user on standard error.
package main

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"

	_ "github.com/sandbox/sandbox/internal/sys/lategc" // for a faster start
)

// The program's own exit statuses follow timeout(1) and the shell.
const (
	exitTimedOut      = 124
	exitFailed        = 125
	exitNotExecutable = 126
	exitNotFound      = 127
)

// A runFunc is the work of a command, as [cobra.Command.RunE] takes it.
type runFunc = func(cmd *cobra.Command, args []string) error

// An exitStatus ends the program without a message.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

func main() { os.Exit(execute()) }

// rootCommand returns the whole tree of commands.
func rootCommand() *cobra.Command {
	build, _ := debug.ReadBuildInfo()
	root := &cobra.Command{
		Use: "sandbox", Version: versionOf(build), SilenceUsage: true, SilenceErrors: true,
		Long: "Run code that nobody has read. State is kept in $SANDBOX_STATE_DIR, by default ~/.local/state/sandbox.\n" +
			"A command that fails exits with 125, unless its help says otherwise.",
		Example: "  sandbox doctor\n  sandbox run -- python3 -c 'print(6*7)'",
	}
	root.Flags().Bool("version", false, "print the version")
	root.AddCommand(runCommand(), buildCommand(), imagesCommand(), doctorCommand(), installCommand())
	root.AddCommand(execCommand(), attachCommand(), logsCommand(), copyCommand(), sshCommand())
	root.AddCommand(psCommand(), inspectCommand(), stopCommand())
	root.AddCommand(upCommand(), downCommand())
	root.AddCommand(snapshotCommand(), auditCommand())
	root.AddCommand(listCommand(), removeCommand(), collectCommand())
	root.AddCommand(unsavedCommand(), serveCommand(), mcpCommand(), changesCommand(), remoteCommand())
	addViaFlag(root)
	addCompletions(root)

	cobra.AddTemplateFunc("hideBoolValues", hideBoolValues)
	root.SetUsageTemplate(strings.ReplaceAll(root.UsageTemplate(), ".FlagUsages", ".FlagUsages | hideBoolValues"))
	return root
}

// hideBoolValues blanks "[=true|false]" in the help, where it makes every switch look as if it took a value.
func hideBoolValues(usages string) string {
	const form = "[=true|false]"
	return strings.ReplaceAll(usages, form, strings.Repeat(" ", len(form)))
}

// execute runs the command line, and returns the program's exit status.
func execute() int {
	err := rootCommand().ExecuteContext(context.Background())
	return int(tellFailure(err))
}

// Sandbox runs a command that nobody has read. It is a thin client of the
// library; `sandbox help` lists what it can do.
package main

import (
	"context"
	"fmt"
	"os"
	"runtime/debug"
	"strings"

	"github.com/spf13/cobra"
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

func rootCommand() *cobra.Command {
	build, _ := debug.ReadBuildInfo()
	root := &cobra.Command{
		Use: "sandbox", Version: versionOf(build), SilenceUsage: true, SilenceErrors: true,
		Long: "Run code that nobody has read. State is kept in $SANDBOX_STATE_DIR, by default ~/.local/state/sandbox.\n" +
			"A command that fails exits with 125, unless its help says otherwise.",
		Example: "  sandbox doctor\n  sandbox run -- python3 -c 'print(6*7)'",
	}
	root.Flags().Bool("version", false, "print the version")
	root.AddCommand(runCommand(), doctorCommand(), snapshotCommand(), auditCommand(), listCommand(), removeCommand(), collectCommand())
	root.AddCommand(unsavedCommand(), serveCommand(), mcpCommand(), changesCommand())
	addCompletions(root)

	cobra.AddTemplateFunc("plainSwitches", plainSwitches)
	root.SetUsageTemplate(strings.ReplaceAll(root.UsageTemplate(), ".FlagUsages", ".FlagUsages | plainSwitches"))
	return root
}

// plainSwitches blanks a form that makes every switch in the help look as if it took a value.
func plainSwitches(usages string) string {
	const form = "[=true|false]"
	return strings.ReplaceAll(usages, form, strings.Repeat(" ", len(form)))
}

func execute() int { return int(tellFailure(rootCommand().ExecuteContext(context.Background()))) }

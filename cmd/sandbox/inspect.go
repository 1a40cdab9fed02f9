package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// psCommand returns `sandbox ps`.
func psCommand() *cobra.Command {
	var all, onlyNames, asJSON bool
	cmd := &cobra.Command{
		Use: "ps [NAME]", Short: "List running sandboxes, or the commands in one", Args: cobra.MaximumNArgs(1),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, args []string) error {
			if len(args) == 1 {
				return printCommands(ctx, m, args[0], asJSON)
			}
			list, err := m.List(ctx, nil)
			list = slices.DeleteFunc(list, func(l sandbox.Listing) bool { return l.State == sandbox.Paused && !all })
			if !onlyNames {
				return errors.Join(err, printList(list, asJSON, sandboxHeading, sandboxRow))
			}
			for _, l := range list {
				fmt.Println(printable.Line(cmp.Or(l.Name, l.ID)))
			}
			return err
		}),
	}
	flags := cmd.Flags()
	flags.BoolVarP(&all, "all", "a", false, "list the paused ones too")
	flags.BoolVarP(&onlyNames, "quiet", "q", false, "print only the names")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("quiet", "json")
	return cmd
}

// A jsonCommand is a [sandbox.ProcessInfo] as the program prints it.
type jsonCommand struct {
	ID       sandbox.ProcessID `json:"id"`
	PID      int               `json:"pid"`
	Args     []string          `json:"args"`
	Terminal bool              `json:"terminal,omitzero"`
	Exit     *sandbox.Exit     `json:"exit,omitzero"`
}

// listCommands leaves out the labels, in which a program may keep a command's variables.
func listCommands(ctx context.Context, guest sandbox.Guest) (list []jsonCommand, _ error) {
	all, err := guest.Processes(ctx)
	for _, p := range all {
		list = append(list, jsonCommand{p.ID, p.PID, p.Args, p.Terminal, p.Exit})
	}
	return list, err
}

func printCommands(ctx context.Context, m *sandbox.Manager, name string, asJSON bool) error {
	conn, err := m.Connect(ctx, name)
	if err != nil {
		return err
	}
	defer conn.Close()
	list, err := listCommands(ctx, conn)
	if err != nil {
		return err
	}
	return printList(list, asJSON, "ID\tPID\tSTATE\tCOMMAND", func(c jsonCommand) []string {
		now := "running"
		if c.Exit != nil {
			now = fmt.Sprint("exited with ", c.Exit.ExitCode)
		}
		return []string{fmt.Sprint(c.ID), fmt.Sprint(c.PID), now, strings.Join(c.Args, " ")}
	})
}

// An inspection is what `sandbox inspect` prints of one sandbox. Only one that has an owner has more than its listing.
type inspection struct {
	sandbox.Listing
	Sandbox  *sandbox.Info  `json:"sandbox,omitzero"`
	Usage    *sandbox.Usage `json:"usage,omitzero"`
	Commands []jsonCommand  `json:"commands,omitempty"`
}

// inspectCommand returns `sandbox inspect`.
func inspectCommand() *cobra.Command {
	return &cobra.Command{
		Use: "inspect NAME...", Short: "Describe sandboxes in JSON", Args: cobra.MinimumNArgs(1),
		RunE: withManager(func(ctx context.Context, m *sandbox.Manager, names []string) error {
			all := []inspection{}
			err := forEach(names, func(name string) error {
				listing, err := findListing(ctx, m, name)
				if err == nil {
					all = append(all, inspect(ctx, m, listing))
				}
				return err
			})
			return errors.Join(err, printJSON(os.Stdout, all))
		}),
	}
}

// inspect adds to a listing as much as the sandbox's owner tells.
func inspect(ctx context.Context, m *sandbox.Manager, listing sandbox.Listing) inspection {
	found := inspection{Listing: listing}
	conn, err := m.Connect(ctx, cmp.Or(listing.ID, listing.Name))
	if err != nil {
		return found
	}
	defer conn.Close()
	found.Sandbox = new(conn.Info())
	if usage, err := conn.Usage(ctx); err == nil {
		found.Usage = &usage
	}
	found.Commands, _ = listCommands(ctx, conn) // the sandbox may be ending
	return found
}

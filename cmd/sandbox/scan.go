package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/snapshot"
)

// exitFound is the status of a scan that finds something, as diff(1) has it.
const exitFound = 1

func scanCommand() *cobra.Command {
	var asJSON bool
	var names []string
	cmd := &cobra.Command{
		Use:   "scan SNAPSHOT ENV...",
		Short: "Look in a snapshot for the values of some variables; exit with 1 if one is there",
		Args:  cobra.MinimumNArgs(1),
		RunE: withStore(func(ctx context.Context, store *snapshot.Store, args []string) error {
			secrets := map[string]string{}
			for _, entry := range append(names, args[1:]...) {
				name, _, _ := strings.Cut(entry, "@")
				secrets[name] = strings.TrimSpace(os.Getenv(name))
				if secrets[name] == "" { // the error does not quote the entry, which may be a secret's value
					return errors.New("give the name of an exported variable, and not its value")
				}
			}
			if len(secrets) == 0 {
				return errors.New("name the variables whose values to look for")
			}
			findings, err := store.Scan(ctx, snapshot.ID(args[0]), secrets)
			if err != nil {
				return err
			}
			if err := printFindings(findings, asJSON); err != nil {
				return err
			}
			if len(findings) > 0 {
				return exitStatus(exitFound)
			}
			return nil
		}),
	}
	cmd.Flags().StringArrayVar(&names, "secret", nil, "look for the value of `ENV`, as given to run")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return cmd
}

func printFindings(findings []snapshot.Finding, asJSON bool) error {
	if asJSON {
		return printJSON(os.Stdout, append([]snapshot.Finding{}, findings...))
	}
	for _, f := range findings {
		fmt.Printf("%s: %d in %s\n", f.Secret, f.Count, printable.Line(f.Path))
	}
	return nil
}

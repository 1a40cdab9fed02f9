package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/text/printable"
)

func listCommand() *cobra.Command {
	var asJSON, volumes bool
	wanted := labels{}
	cmd := &cobra.Command{
		Use: "ls", Short: "List running and paused sandboxes, or volumes", Args: cobra.NoArgs,
		RunE: managing(func(ctx context.Context, m *sandbox.Manager, _ []string) error {
			if volumes {
				list, err := m.Volumes(ctx)
				return errors.Join(err, printList(list, asJSON, "NAME\tSAVED\tNOTES", func(v sandbox.VolumeInfo) []string {
					losses := strings.FieldsFunc(v.Losses, func(r rune) bool { return r == '\n' })
					return []string{v.Name, localTime(v.Saved), strings.Join(lossNotes(losses, v.Unsaved), ", ")}
				}))
			}
			list, err := m.List(ctx, wanted)
			return errors.Join(err, printList(list, asJSON, "NAME\tSTATE\tPROVIDER\tIMAGE\tSINCE\tPID\tNOTES", rowOf))
		}),
	}
	flags := cmd.Flags()
	flags.Var(text{wanted}, "label", "list only those labelled `K=V`")
	flags.BoolVar(&volumes, "volumes", false, "list volumes instead")
	flags.BoolVar(&asJSON, "json", false, "print JSON")
	cmd.MarkFlagsMutuallyExclusive("label", "volumes")
	return cmd
}

func rowOf(l sandbox.Listing) []string {
	pid, notes := "-", labels(l.Labels).list()
	if l.PID != 0 {
		pid = fmt.Sprint(l.PID)
	}
	for _, volume := range l.Volumes {
		notes = append(notes, "volume "+volume)
	}
	notes = append(notes, lossNotes(l.Losses, l.Unsaved)...)
	return []string{cmp.Or(l.Name, l.ID), string(l.State), cmp.Or(l.Provider, "-"), l.Image, localTime(l.Since), pid, strings.Join(notes, ", ")}
}

// lossNotes has the first loss alone, since a row is one line.
func lossNotes(losses []string, unsavedDir string) (notes []string) {
	if len(losses) > 0 {
		notes = append(notes, losses[0])
	}
	if len(losses) > 1 {
		notes = append(notes, fmt.Sprintf("%d more losses in --json", len(losses)-1))
	}
	if unsavedDir != "" {
		notes = append(notes, "unsaved files in "+unsavedDir+" (see `sandbox unsaved`)")
	}
	return notes
}

func localTime(t time.Time) string { return t.Local().Format(time.DateTime) }

func printList[T any](list []T, asJSON bool, heading string, row func(T) []string) error {
	if asJSON {
		return printJSON(os.Stdout, append([]T{}, list...))
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, heading)
	for _, item := range list {
		cells := row(item)
		for i, cell := range cells {
			cells[i] = printable.Line(cell)
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// labels are a flag that may be repeated.
type labels map[string]string

func (l labels) UnmarshalText(entry []byte) error {
	name, value, ok := strings.Cut(string(entry), "=")
	if l[name] = value; !ok || name == "" {
		return errors.New("use K=V")
	}
	return nil
}

func (l labels) list() (entries []string) {
	for _, name := range slices.Sorted(maps.Keys(l)) {
		entries = append(entries, name+"="+l[name])
	}
	return entries
}

func describeNames(name string, volumes []string) string {
	var names []string
	if name != "" {
		names = append(names, name)
	}
	for _, volume := range volumes {
		names = append(names, "volume "+volume)
	}
	return strings.Join(names, " and ")
}

// showRecovery says what became of a sandbox whose owner died.
func showRecovery(event sandbox.Event) {
	if event.Kind != sandbox.EventRecovered {
		return
	}
	what := describeNames(event.Sandbox.Name, event.Sandbox.Volumes)
	outcome := "its files are saved as they were at the end"
	if event.Err != nil {
		outcome = event.Err.Error()
	}
	if event.Sandbox.Labels[sandbox.KeptLabel] != "" {
		outcome += "; `sandbox changes " + event.Sandbox.Name + "` gets its workspace's changes"
	}
	fmt.Fprintln(standardError, printable.Line(fmt.Sprintf("sandbox: the owner of %s died; %s", what, outcome)))
}

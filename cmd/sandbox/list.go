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
	"github.com/sandbox/sandbox/internal/printable"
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
					return []string{v.Name, localTime(v.Saved), unsavedNote(v.Unsaved)}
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
	if l.Unsaved != "" {
		notes = append(notes, unsavedNote(l.Unsaved))
	}
	return []string{cmp.Or(l.Name, l.ID), string(l.State), cmp.Or(l.Provider, "-"), l.Image, localTime(l.Since), pid, strings.Join(notes, ", ")}
}

func unsavedNote(dir string) string {
	if dir == "" {
		return ""
	}
	return "unsaved files in " + dir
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

// showRecovery says what became of a sandbox whose owner died.
func showRecovery(event sandbox.Event) {
	if event.Kind != sandbox.EventRecovered {
		return
	}
	var what []string
	if event.Sandbox.Name != "" {
		what = append(what, event.Sandbox.Name)
	}
	for _, volume := range event.Sandbox.Volumes {
		what = append(what, "volume "+volume)
	}
	outcome := "its files are saved as they were at the end"
	if event.Err != nil {
		outcome = event.Err.Error()
	}
	fmt.Fprintln(os.Stderr, printable.Line(fmt.Sprintf("sandbox: the owner of %s died; %s", strings.Join(what, " and "), outcome)))
}

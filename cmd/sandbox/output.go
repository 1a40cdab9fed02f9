package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// An outputFlag is --output, which is another way to give an export its FILE.
type outputFlag struct{ path string }

func (f *outputFlag) register(flags *pflag.FlagSet) {
	flags.StringVarP(&f.path, "output", "o", "", "write to `FILE`")
}

// write writes to the file that the arguments in named or the flag give, or else to standard output.
func (f *outputFlag) write(named []string, write func(io.Writer) error) error {
	if len(named) > 0 && f.path != "" {
		return errors.New("name the file once: as an argument, or with --output")
	}
	return writeOutput(cmp.Or(append(named, f.path, "-")...), write)
}

// writeOutput writes all of a file or none, or else to standard output if path is "-".
func writeOutput(path string, write func(io.Writer) error) error {
	if path == "-" {
		if isTerminal(os.Stdout) {
			return errors.New("name a file, or redirect the output")
		}
		return write(standardOutput)
	}
	draft, err := newDraft(path)
	if err != nil {
		return err
	}
	defer os.Remove(draft.Name())
	defer draft.Close()
	if err := write(draft); err != nil {
		return err
	}
	if err := draft.Sync(); err != nil {
		return err
	}
	if err := draft.Close(); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

// newDraft creates a temporary file beside path, which is to be renamed to path.
func newDraft(path string) (*os.File, error) {
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fmt.Errorf("%s is not a regular file; use - and redirect the output instead", path)
	}
	draft, err := os.CreateTemp(filepath.Dir(path), filepath.Base(path)+".*")
	if err != nil {
		return nil, fmt.Errorf("cannot write %s: %w", path, fileops.Cause(err))
	}
	return draft, nil
}

// checkOutput fails if the file that a flag names could not be written, so that a long run is not wasted.
func checkOutput(flag, path string) error {
	switch {
	case path == "-" && isTerminal(os.Stdout):
		return fmt.Errorf("%s: name a file, or redirect the output", flag)
	case path == "", path == "-":
		return nil
	}
	draft, err := newDraft(path)
	if err != nil {
		return fmt.Errorf("%s: %w", flag, err)
	}
	closeErr := draft.Close()
	removeErr := os.Remove(draft.Name())
	return errors.Join(closeErr, removeErr)
}

// openInput opens the file at path, or returns standard input if path is "-".
func openInput(path string) (*os.File, error) {
	if path == "-" {
		return os.Stdin, nil
	}
	return os.Open(path)
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

// printList prints list as JSON, or as a table whose heading has a tab between its columns.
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

func localTime(t time.Time) string { return t.Local().Format(time.DateTime) }

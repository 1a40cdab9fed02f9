package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/sandbox/sandbox/internal/sys/fileops"
)

// An outputFlag is another way to give an export its FILE.
type outputFlag struct{ path string }

func (f *outputFlag) register(flags *pflag.FlagSet) {
	flags.StringVarP(&f.path, "output", "o", "", "write to `FILE`")
}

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
	if err := cmp.Or(write(draft), draft.Sync(), draft.Close()); err != nil {
		return err
	}
	return os.Rename(draft.Name(), path)
}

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

// checkOutput finds out before a long run that its result could not be written.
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
	return errors.Join(draft.Close(), os.Remove(draft.Name()))
}

func isTerminal(file *os.File) bool { return term.IsTerminal(int(file.Fd())) }

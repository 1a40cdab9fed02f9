package main

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/spf13/pflag"
	"golang.org/x/term"

	"github.com/sandbox/sandbox/internal/fileops"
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
		if term.IsTerminal(int(os.Stdout.Fd())) {
			return errors.New("name a file, or redirect the output")
		}
		return write(os.Stdout)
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
	case path == "-" && term.IsTerminal(int(os.Stdout.Fd())):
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

// printJSON escapes all that a terminal would act on, and not only what JSON must.
func printJSON(w io.Writer, value any) error {
	encoded, err := json.MarshalIndent(value, "", "  ")
	if err != nil {
		return err
	}
	var safe []byte
	for _, r := range string(encoded) {
		if r == '\n' || unicode.IsPrint(r) {
			safe = utf8.AppendRune(safe, r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			safe = fmt.Appendf(safe, `\u%04x`, unit)
		}
	}
	_, err = w.Write(append(safe, '\n'))
	return err
}

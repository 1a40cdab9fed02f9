package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/text/printable"
)

// exitUnverified is the status for a record that fails verification.
const exitUnverified = 1

// trustFlags give the keys and the signed head against which a bundle is verified.
type trustFlags struct {
	keys []string
	head string
}

// register adds the flags to cmd, and returns cmd.
func (f *trustFlags) register(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().StringArrayVar(&f.keys, "key", nil, "trust the public keys in `FILE`")
	cmd.Flags().StringVar(&f.head, "head", "", "require all that the signed head in `FILE` covers")
	return cmd
}

// parseFile parses the file that a flag names. Its errors name the flag.
func parseFile[T any](flag, path string, parse func([]byte) (T, error)) (value T, _ error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return value, fmt.Errorf("%s %s: %w", flag, path, err)
	}
	value, err = parse(text)
	if err != nil {
		return value, fmt.Errorf("%s %s: %w", flag, path, err)
	}
	return value, nil
}

// read loads the files that the flags name.
func (f *trustFlags) read(cmd *cobra.Command) (trust audit.Trust, err error) {
	for _, path := range f.keys {
		keys, err := parseFile("--key", path, audit.ParseKeys)
		if err != nil {
			return trust, err
		}
		trust.Keys = append(trust.Keys, keys...)
	}
	if cmd.Flags().Changed("head") { // an empty variable in a script must not turn the check off
		trust.Head, err = parseFile("--head", f.head, audit.ParseHead)
	}
	return trust, err
}

func verifyCommand() *cobra.Command {
	var f trustFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use: "verify BUNDLE", Short: "Check a bundle offline, and exit with 1 if it fails", Args: cobra.ExactArgs(1),
		RunE: func(cmd *cobra.Command, args []string) error {
			trust, err := f.read(cmd)
			if err != nil {
				return err
			}
			bundle, err := openInput(args[0])
			if err != nil {
				return err
			}
			defer bundle.Close()
			report, err := audit.Verify(bundle, trust)
			switch {
			case err != nil:
				return reportUnverified(err)
			case asJSON:
				return printJSON(os.Stdout, report)
			}
			_, err = fmt.Print(report)
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return f.register(cmd)
}

// reportUnverified prints an error that says that a record fails verification, and returns exitUnverified
// in its place. It returns any other error as it is.
func reportUnverified(err error) error {
	if !errors.Is(err, audit.ErrTampered) && !errors.Is(err, audit.ErrTruncated) && !errors.Is(err, audit.ErrUntrusted) {
		return err
	}
	fmt.Fprintln(os.Stderr, "sandbox:", printable.Line(forUser(err.Error())))
	return exitStatus(exitUnverified)
}

// A bundleFunc verifies a bundle, and prints something from it.
type bundleFunc func(bundle io.ReadSeeker, trust audit.Trust) error

// withBundle makes a command of work. The command's argument is a bundle's file or, if there is no such
// file, a log in the state directory.
func (f *trustFlags) withBundle(work bundleFunc) runFunc {
	return func(cmd *cobra.Command, args []string) error {
		trust, err := f.read(cmd)
		if err != nil {
			return err
		}
		if namesLog(args[0]) {
			return withStoredLog(trust, work)(cmd, args)
		}
		bundle, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer bundle.Close()
		return reportUnverified(work(bundle, trust))
	}
}

// namesLog reports whether an argument is to be taken for a log, because it cannot be a bundle's file.
func namesLog(arg string) bool {
	info, err := os.Stat(arg)
	if err == nil {
		return info.IsDir()
	}
	return errors.Is(err, fs.ErrNotExist) && !strings.ContainsAny(arg, `/\`)
}

// withStoredLog makes a command that calls work with the bundle of a log. Unless trust has keys, the state
// directory's own key is trusted.
func withStoredLog(trust audit.Trust, work bundleFunc) runFunc {
	return withLogs(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, args []string) error {
		if trust.Keys == nil {
			trust.Keys, _ = audit.ParseKeys(logs.PublicKey()) // cannot fail, since the store has just encoded the key
		}
		export := func(w io.Writer) error { return logs.Export(ctx, logIDOf(ctx, m, args[0]), w) }
		err := withExportedLog(export, trust, work)
		if errors.Is(err, audit.ErrNotFound) {
			return fmt.Errorf("there is no file, log or sandbox %q", args[0])
		}
		return reportUnverified(err)
	})
}

// withExportedLog exports a log to a temporary file, since work needs to seek, and calls work with that file.
func withExportedLog(export func(io.Writer) error, trust audit.Trust, work bundleFunc) error {
	file, err := os.CreateTemp("", "sandbox-audit-")
	if err != nil {
		return err
	}
	// The file is unlinked at once where the system allows that, since a pager that quits ends this program.
	if err := os.Remove(file.Name()); err != nil {
		defer os.Remove(file.Name())
	}
	defer file.Close()
	if err := export(file); err != nil {
		return err
	}
	if _, err := file.Seek(0, io.SeekStart); err != nil {
		return err
	}
	return work(file, trust)
}

func showCommand() *cobra.Command {
	var f trustFlags
	var asHTML bool
	cmd := &cobra.Command{
		Use: "show BUNDLE|LOG", Short: "Verify a record and print its timeline; exit with 1 if it fails",
		Args: cobra.ExactArgs(1),
		RunE: f.withBundle(func(bundle io.ReadSeeker, trust audit.Trust) error {
			if asHTML {
				return audit.WriteHTML(os.Stdout, bundle, trust)
			}
			return audit.WriteText(os.Stdout, bundle, trust)
		}),
	}
	cmd.Flags().BoolVar(&asHTML, "html", false, "print one self-contained page")
	return f.register(cmd)
}

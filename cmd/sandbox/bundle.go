package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/text/printable"
)

const exitUnverified = 1

// trustFlags are what a verifier knows beside the bundle.
type trustFlags struct {
	keys []string
	head string
}

func (f *trustFlags) register(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().StringArrayVar(&f.keys, "key", nil, "trust the public keys in `FILE`")
	cmd.Flags().StringVar(&f.head, "head", "", "require all that the signed head in `FILE` covers")
	return cmd
}

func parseFile[T any](flag, path string, parse func([]byte) (T, error)) (value T, _ error) {
	text, err := os.ReadFile(path)
	if err == nil {
		value, err = parse(text)
	}
	if err != nil {
		return value, fmt.Errorf("%s %s: %w", flag, path, err)
	}
	return value, nil
}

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
			bundle := os.Stdin
			if err == nil && args[0] != "-" {
				bundle, err = os.Open(args[0])
			}
			if err != nil {
				return err
			}
			defer bundle.Close()
			report, err := audit.Verify(bundle, trust)
			switch {
			case err != nil:
				return unverified(err)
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

func unverified(err error) error {
	if !errors.Is(err, audit.ErrTampered) && !errors.Is(err, audit.ErrTruncated) && !errors.Is(err, audit.ErrUntrusted) {
		return err
	}
	fmt.Fprintln(os.Stderr, "sandbox:", printable.Line(err.Error()))
	return exitStatus(exitUnverified)
}

// reading makes a command of work on a bundle's file or, if there is none of that name, on a log.
func (f *trustFlags) reading(work func(io.ReadSeeker, audit.Trust) error) func(*cobra.Command, []string) error {
	return func(cmd *cobra.Command, args []string) error {
		trust, err := f.read(cmd)
		if err != nil {
			return err
		}
		if info, err := os.Stat(args[0]); errors.Is(err, fs.ErrNotExist) && !strings.ContainsAny(args[0], `/\`) || err == nil && info.IsDir() {
			return logging(func(ctx context.Context, m *sandbox.Manager, logs *audit.Store, _ []string) error {
				if trust.Keys == nil {
					trust.Keys, _ = audit.ParseKeys(logs.PublicKey()) // it has just been encoded
				}
				err := throughFile(func(w io.Writer) error { return logs.Export(ctx, logOf(ctx, m, args[0]), w) }, trust, work)
				if errors.Is(err, audit.ErrNotFound) {
					return fmt.Errorf("there is no file, log or sandbox %q", args[0])
				}
				return unverified(err)
			})(cmd, args)
		}
		bundle, err := os.Open(args[0])
		if err != nil {
			return err
		}
		defer bundle.Close()
		return unverified(work(bundle, trust))
	}
}

func throughFile(export func(io.Writer) error, trust audit.Trust, work func(io.ReadSeeker, audit.Trust) error) error {
	file, err := os.CreateTemp("", "sandbox-audit-")
	if err != nil {
		return err
	}
	// Where it can, it goes at once, since a pager that quits ends this program.
	if os.Remove(file.Name()) != nil {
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
		Use: "show BUNDLE|LOG", Short: "Verify a record and print its timeline; exit with 1 if it fails", Args: cobra.ExactArgs(1),
		RunE: f.reading(func(bundle io.ReadSeeker, trust audit.Trust) error {
			if asHTML {
				return audit.WriteHTML(os.Stdout, bundle, trust)
			}
			return audit.WriteText(os.Stdout, bundle, trust)
		}),
	}
	cmd.Flags().BoolVar(&asHTML, "html", false, "print one self-contained page")
	return f.register(cmd)
}

func allowlistCommand() *cobra.Command {
	var f trustFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use: "allowlist BUNDLE|LOG", Short: "Verify a record and propose its egress as a spec file; exit with 1 if it fails", Args: cobra.ExactArgs(1),
		RunE: f.reading(func(bundle io.ReadSeeker, trust audit.Trust) error {
			proposal, err := audit.Allowlist(bundle, trust)
			switch {
			case err != nil:
				return err
			case asJSON:
				return printJSON(os.Stdout, proposal)
			}
			_, err = fmt.Print(specOf(proposal))
			return err
		}),
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	return f.register(cmd)
}

// specOf can quote as Go does, since a proposal has only plain ASCII.
func specOf(p audit.Proposal) string {
	var spec strings.Builder
	list := func(indent, name string, rules []string) {
		if fmt.Fprintf(&spec, "%s%s:", indent, name); len(rules) == 0 {
			spec.WriteString(" []")
		}
		for _, rule := range rules {
			fmt.Fprintf(&spec, "\n%s  - %q", indent, rule)
		}
		spec.WriteString("\n")
	}
	if !p.Trusted {
		spec.WriteString("# UNTRUSTED: no key was given, so anyone could have made this bundle.\n")
	}
	spec.WriteString("# The guest chose these hosts. Read them before you use this.\negress:\n")
	list("  ", "allow", p.Allow)
	for _, rule := range p.Denied {
		fmt.Fprintf(&spec, "    # denied: %s\n", rule)
	}
	if len(p.Secrets) > 0 {
		spec.WriteString("  secrets:\n")
	}
	for _, name := range slices.Sorted(maps.Keys(p.Secrets)) {
		fmt.Fprintf(&spec, "    - name: %[1]q\n      fromEnv: %[1]q\n", name)
		list("      ", "for", p.Secrets[name])
	}
	return spec.String()
}

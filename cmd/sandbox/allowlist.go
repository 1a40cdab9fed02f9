package main

import (
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/sandbox/sandbox/audit"
)

func allowlistCommand() *cobra.Command {
	var f trustFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "allowlist BUNDLE|LOG",
		Short: "Verify a record and propose its egress as a spec file; exit with 1 if it fails",
		Args:  cobra.ExactArgs(1),
		RunE: f.withBundle(func(bundle io.ReadSeeker, trust audit.Trust) error {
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

// specOf writes a proposal as a spec file. Go's quoting is valid YAML here, since a proposal has only plain ASCII.
func specOf(p audit.Proposal) string {
	var spec strings.Builder
	list := func(indent, name string, rules []string) {
		fmt.Fprintf(&spec, "%s%s:", indent, name)
		if len(rules) == 0 {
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

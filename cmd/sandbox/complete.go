package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
)

// addCompletions gives cmd and its subcommands shell completion. It goes by the words that the help has for
// arguments and values, such as SNAPSHOT, so that the help and the completion cannot differ.
func addCompletions(cmd *cobra.Command) {
	for _, child := range cmd.Commands() {
		addCompletions(child)
	}
	if !cmd.HasSubCommands() {
		cmd.ValidArgsFunction = completeArgument
	}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		if flag.NoOptDefVal != "" { // a switch takes no value
			return
		}
		word, _ := pflag.UnquoteUsage(flag)
		completeValue := func(_ *cobra.Command, _ []string, typed string) ([]string, cobra.ShellCompDirective) {
			return complete(word, typed)
		}
		// This fails only for a flag that does not exist, or that has a completion already.
		_ = cmd.RegisterFlagCompletionFunc(flag.Name, completeValue)
	})
}

// completeArgument completes the argument that follows those in before, by its word in cmd.Use.
func completeArgument(cmd *cobra.Command, before []string, typed string) ([]string, cobra.ShellCompDirective) {
	words := slices.DeleteFunc(strings.Fields(cmd.Use)[1:], func(word string) bool { return word == "[flags]" })
	i := len(before)
	if strings.HasSuffix(cmd.Use, "...") {
		i = min(i, len(words)-1)
	}
	if i >= len(words) {
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
	if volumes, _ := cmd.Flags().GetBool("volumes"); volumes { // most commands have no such flag
		return complete("VOLUME", typed)
	}
	return complete(strings.Trim(words[i], "[]."), typed)
}

// complete returns the values that start with typed, for a word of the help such as SNAPSHOT.
func complete(word, typed string) (choices []string, directive cobra.ShellCompDirective) {
	directive = cobra.ShellCompDirectiveNoFileComp
	switch word {
	case "FILE", "SOURCE", "TARGET", "BUNDLE", "PATH", "PATTERN", "REF", "HOST:GUEST[:rw]":
		directive = cobra.ShellCompDirectiveDefault
	case "DIR":
		directive = cobra.ShellCompDirectiveFilterDirs
	case "BOUNDARIES":
		chosen := typed[:strings.LastIndexByte(typed, ',')+1]
		all := sandbox.Container | sandbox.UserKernel | sandbox.MicroVM | sandbox.Wasm
		for name := range strings.SplitSeq(all.String(), ",") {
			choices = append(choices, chosen+name)
		}
	case "LEVEL":
		choices = []string{sandbox.Directory.String(), sandbox.Filesystem.String(), sandbox.Memory.String()}
	case "PROVIDER":
		for _, p := range auto.Providers() {
			choices = append(choices, p.Name())
		}
	case "NAME":
		choices = savedSandboxes()
	case "REMAINS":
		choices = savedRemains()
	case "VOLUME":
		choices = savedVolumes()
	case "SNAPSHOT", "OLD", "NEW":
		choices = savedSnapshots()
	case "LOG":
		choices = slices.Concat(savedSandboxes(), savedLogs())
	case "BUNDLE|LOG":
		choices = slices.Concat(savedSandboxes(), savedLogs())
		directive = cobra.ShellCompDirectiveDefault
	case "NAME:PATH":
		choices = withColon(savedVolumes())
		directive |= cobra.ShellCompDirectiveNoSpace
	case "SNAPSHOT:PATH":
		choices = withColon(savedSnapshots())
		directive |= cobra.ShellCompDirectiveNoSpace
	}
	choices = slices.DeleteFunc(choices, func(choice string) bool { return !strings.HasPrefix(choice, typed) })
	return choices, directive
}

func withColon(names []string) []string {
	for i := range names {
		names[i] += ":"
	}
	return names
}

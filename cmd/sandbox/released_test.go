package main

import (
	"cmp"
	"encoding"
	"fmt"
	"os"
	"reflect"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/build"
	"github.com/sandbox/sandbox/snapshot"
)

func assertRecorded(t *testing.T, path string, lines []string) {
	recorded, err := os.ReadFile(path)
	require.NoError(t, err)
	assert.ElementsMatch(t, strings.Split(strings.TrimSpace(string(recorded)), "\n"), lines,
		"Those only in list A have been released: put them back. Those only in list B are new: add each as a line to %s.",
		path)
}

func describeCommand(cmd *cobra.Command) []string {
	_, arguments, _ := strings.Cut(cmd.Use, " ")
	lines := []string{strings.TrimSpace(cmd.CommandPath() + " " + arguments)}
	cmd.Flags().VisitAll(func(flag *pflag.Flag) {
		lines = append(lines, fmt.Sprintf("%s --%s: %s", cmd.CommandPath(), flag.Name, flag.Value.Type()))
		if flag.Shorthand != "" {
			lines = append(lines, fmt.Sprintf("%s -%s: --%s", cmd.CommandPath(), flag.Shorthand, flag.Name))
		}
	})
	for _, child := range cmd.Commands() {
		lines = append(lines, describeCommand(child)...)
	}
	return lines
}

func TestReleasedCommandsAndFlagsStay(t *testing.T) {
	root := rootCommand()
	root.InitDefaultCompletionCmd()
	assertRecorded(t, "testdata/commands.txt", describeCommand(root))
}

func TestReleasedExitStatusesStay(t *testing.T) {
	assert.Equal(t, []int{1, 1, 124, 125, 126, 127},
		[]int{exitFound, exitUnverified, exitTimedOut, exitFailed, exitNotExecutable, exitNotFound})
}

// describeJSON lists the path and the type of each plain value.
func describeJSON(path string, t reflect.Type) (lines []string) {
	switch kind := t.Kind(); {
	case kind == reflect.String, t.Implements(reflect.TypeFor[encoding.TextMarshaler]()):
		return []string{path + ": string"}
	case kind == reflect.Bool:
		return []string{path + ": boolean"}
	case kind == reflect.Pointer:
		return describeJSON(path, t.Elem())
	case kind == reflect.Slice:
		return describeJSON(path+"[]", t.Elem())
	case kind == reflect.Map:
		return describeJSON(path+".*", t.Elem())
	case kind != reflect.Struct:
		return []string{path + ": number"}
	}
	for field := range t.Fields() {
		switch name, _, _ := strings.Cut(field.Tag.Get("json"), ","); {
		case field.Anonymous && name == "":
			lines = append(lines, describeJSON(path, field.Type)...)
		case field.IsExported() && name != "-":
			lines = append(lines, describeJSON(path+"."+cmp.Or(name, field.Name), field.Type)...)
		}
	}
	return lines
}

func TestReleasedJSONMembersStay(t *testing.T) {
	var lines []string
	for command, printed := range map[string]any{
		"run": jsonResult{}, "doctor": []sandbox.ProviderStatus{}, "ls": []sandbox.Listing{},
		"ls --volumes": []sandbox.VolumeInfo{}, "gc": sandbox.Collected{},
		"snapshot ls": []snapshot.Info{}, "snapshot diff": []snapshot.Change{}, "snapshot scan": []snapshot.Finding{},
		"audit ls": []audit.Info{}, "audit head": audit.Head{}, "audit verify": audit.Report{},
		"audit allowlist": audit.Proposal{}, "build": build.Image{}, "images": []build.Image{},
	} {
		lines = append(lines, describeJSON(command+" ", reflect.TypeOf(printed))...)
	}
	assertRecorded(t, "testdata/json.txt", lines)
}

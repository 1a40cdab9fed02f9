package specfile

import (
	"bytes"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// habits break YAML in ways that its parser describes badly, or places on another line.
var habits = []struct {
	pattern *regexp.Regexp
	advice  string
}{
	{regexp.MustCompile("(?m)^(```|~~~)"), "this is a Markdown fence; keep only the lines between the fences"},
	{regexp.MustCompile(`(?m)(^ *|[:-])\x{a0}`), "it has a no-break space, as text from a web page may; type an ordinary one"},
	{regexp.MustCompile(`(?m)^[ \t]*/[/*]`), "a comment starts with #"},
	{regexp.MustCompile(`(?m)^ *\t[ \t]*[^\s#]`), "it is indented with a tab; YAML takes only spaces"},
}

// explainSyntax is only for text that did not parse, since a quoted value may hold anything.
func explainSyntax(data []byte, err error) error {
	for _, habit := range habits {
		if at := habit.pattern.FindIndex(data); at != nil {
			return fmt.Errorf("line %d: %s", lineAt(data, at[0]), habit.advice)
		}
	}
	return tidy(err)
}

func lineAt(data []byte, offset int) int { return 1 + bytes.Count(data[:offset], []byte("\n")) }

func tidy(err error) error {
	if err == nil {
		return nil
	}
	if typed, ok := errors.AsType[*yaml.TypeError](err); ok {
		return errors.New(strings.Join(typed.Errors, "; "))
	}
	return errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
}

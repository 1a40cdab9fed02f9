package specfile

import (
	"errors"
	"fmt"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v3"
)

// These patterns match the two messages of the YAML library that name a Go type.
var (
	unknownKeyMessage = regexp.MustCompile(`(?s)^(line \d+): field (.*) not found in type `)
	wrongTypeMessage  = regexp.MustCompile(`(?s)^(line \d+): cannot unmarshal .* into (.*)$`)
)

// syntaxError describes text that the YAML library could not parse.
func syntaxError(err error) error {
	return fmt.Errorf("not valid YAML or JSON: %s", strings.TrimPrefix(err.Error(), "yaml: "))
}

// withoutGoTypes rewords the first complaint of the YAML library for a person who knows only the file.
func withoutGoTypes(err error) error {
	typeErr, ok := errors.AsType[*yaml.TypeError](err)
	if !ok {
		return errors.New(strings.TrimPrefix(err.Error(), "yaml: "))
	}
	message := typeErr.Errors[0]
	if match := unknownKeyMessage.FindStringSubmatch(message); match != nil {
		return fmt.Errorf("%s: unknown key %.60q", match[1], match[2])
	}
	if match := wrongTypeMessage.FindStringSubmatch(message); match != nil {
		return fmt.Errorf("%s: expected %s", match[1], shapeOf(match[2]))
	}
	return errors.New(message)
}

// shapeOf says what a file must have for a value of the named Go type.
func shapeOf(goType string) string {
	switch {
	case goType == "bool":
		return "true or false, without quotes"
	case strings.HasPrefix(goType, "[]"):
		return "a list"
	case strings.HasPrefix(goType, "map["), strings.HasPrefix(goType, "specfile."):
		return "keys and values"
	}
	return "a single value"
}

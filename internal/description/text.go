package description

import (
	"fmt"
	"strings"

	"github.com/sandbox/sandbox/provider"
)

// These bounds, in bytes, hold on every engine. maxArgument is Linux's own.
const (
	maxArgument  = 128<<10 - 1
	maxArguments = 2 << 20
	maxVariables = 1 << 20
	maxText      = 4096
	// itemCost is what an argument or a variable counts beside its bytes, which bounds their number too.
	itemCost = 16
)

// CheckText refuses a name or a path that is too long or has a NUL byte.
func CheckText(texts ...string) error {
	for _, text := range texts {
		if len(text) > maxText {
			return fmt.Errorf("%w: %.60q has more than %d bytes", provider.ErrLimit, text, maxText)
		}
		if strings.ContainsRune(text, 0) {
			return fmt.Errorf("%.60q has a NUL byte", text)
		}
	}
	return nil
}

// CheckArgs refuses arguments that no Linux program could be given.
func CheckArgs(args []string) error {
	total := 0
	for i, arg := range args {
		total += itemCost + len(arg)
		switch {
		case len(arg) > maxArgument:
			return fmt.Errorf("%w: argument %d has more than %d bytes; pass it in a file or as input",
				provider.ErrLimit, i, maxArgument)
		case total > maxArguments:
			return fmt.Errorf("%w: the arguments take more than %d MiB", provider.ErrLimit, maxArguments>>20)
		case strings.ContainsRune(arg, 0):
			return fmt.Errorf("%.60q has a NUL byte", arg)
		}
	}
	return nil
}

// CheckEnv is like CheckArgs for variables. Its errors show no value, since a value may be private.
func CheckEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		size := len(name) + len("=") + len(value)
		total += itemCost + size
		switch {
		case name == "" || strings.ContainsAny(name, "=\x00"):
			return fmt.Errorf("%.60q cannot name an environment variable", name)
		case size > maxArgument:
			return fmt.Errorf("%w: the variable %.60s has more than %d bytes; pass it in a file",
				provider.ErrLimit, name, maxArgument)
		case total > maxVariables:
			return fmt.Errorf("%w: the variables take more than %d MiB", provider.ErrLimit, maxVariables>>20)
		case strings.ContainsRune(value, 0):
			return fmt.Errorf("the value of %.60s has a NUL byte", name)
		}
	}
	return nil
}

package sandbox

import (
	"fmt"
	"strings"
)

// These hold on every engine. The first is Linux's own.
const (
	maxArgument     = 128<<10 - 1
	maxArguments    = 2 << 20
	maxVariables    = 1 << 20
	maxCommandLabel = 512 << 10
	maxText         = 4096
	// eachCosts so much beside its bytes, which bounds their number too.
	eachCosts = 16
)

// checkText is for names and paths.
func checkText(texts ...string) error {
	for _, text := range texts {
		if len(text) > maxText {
			return fmt.Errorf("%w: %.60q has more than %d bytes", ErrLimit, text, maxText)
		}
		if strings.ContainsRune(text, 0) {
			return fmt.Errorf("%.60q has a NUL byte", text)
		}
	}
	return nil
}

func checkArgs(args []string) error {
	total := 0
	for i, arg := range args {
		switch total += eachCosts + len(arg); {
		case len(arg) > maxArgument:
			return fmt.Errorf("%w: argument %d has more than %d bytes; pass it in a file or as input", ErrLimit, i, maxArgument)
		case total > maxArguments:
			return fmt.Errorf("%w: the arguments take more than %d MiB", ErrLimit, maxArguments>>20)
		case strings.ContainsRune(arg, 0):
			return fmt.Errorf("%.60q has a NUL byte", arg)
		}
	}
	return nil
}

// checkEnv shows no value, since it may be private.
func checkEnv(env map[string]string) error {
	total := 0
	for name, value := range env {
		size := len(name) + len("=") + len(value)
		switch total += eachCosts + size; {
		case name == "" || strings.ContainsAny(name, "=\x00"):
			return fmt.Errorf("%.60q cannot name an environment variable", name)
		case size > maxArgument:
			return fmt.Errorf("%w: the variable %.60s has more than %d bytes; pass it in a file", ErrLimit, name, maxArgument)
		case total > maxVariables:
			return fmt.Errorf("%w: the variables take more than %d MiB", ErrLimit, maxVariables>>20)
		case strings.ContainsRune(value, 0):
			return fmt.Errorf("the value of %.60s has a NUL byte", name)
		}
	}
	return nil
}

package build

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/sandbox/sandbox"
)

// variables returns what a stage's instructions can refer to. An ENV wins over an ARG.
func (s *stage) variables() map[string]string {
	all := maps.Clone(s.args)
	for _, entry := range s.image.Config.Env {
		name, value, _ := strings.Cut(entry, "=")
		all[name] = value
	}
	return all
}

func (s *stage) setEnv(name, value string) {
	env := &s.image.Config.Env
	if i := slices.IndexFunc(*env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }); i >= 0 {
		(*env)[i] = name + "=" + value
	} else {
		*env = append(*env, name+"="+value)
	}
}

// environment is a [shell.EnvGetter].
type environment map[string]string

func (e environment) Keys() []string { return slices.Sorted(maps.Keys(e)) }

func (e environment) Get(name string) (string, bool) {
	value, ok := e[name]
	return value, ok
}

// maxExpanded bounds the results of all of a build's expansions, each of which could otherwise square the last.
const maxExpanded = 64 << 20

// expander returns the function that puts a stage's present variables in a word.
func (b *builder) expander(s *stage) instructions.SingleWordExpander {
	return b.expanderWith(b.lexer, s)
}

func (b *builder) expanderWith(lexer *shell.Lex, s *stage) instructions.SingleWordExpander {
	variables := environment(s.variables())
	return func(word string) (string, error) {
		if err := b.checkExpansion(word, variables); err != nil {
			return "", err
		}
		expanded, _, err := lexer.ProcessWord(word, variables)
		b.expanded += len(expanded)
		return expanded, err
	}
}

// referenceStart matches a variable's name after its "$", and "//" if each match in its value is to be replaced.
var referenceStart = regexp.MustCompile(`^\$(\{?)([\pL\p{Nd}_]*)(//)?`)

// checkExpansion fails if a word could expand to more than the build has left. It never underestimates.
func (b *builder) checkExpansion(word string, variables environment) error {
	// repeats has, for each open "${", how often what is inside it may appear in the result.
	repeats := []float64{1}
	// After a quote or an escape, a "}" may be only text.
	isPlain := true
	size := float64(b.expanded)
	for i, letter := range word {
		current := repeats[len(repeats)-1]
		size += current * float64(utf8.RuneLen(letter))
		switch {
		case letter == '$':
			match := referenceStart.FindStringSubmatch(word[i:])
			length := float64(len(variables[match[2]]))
			size += current * length
			if match[3] != "" {
				current *= length + 1
			}
			if match[1] != "" {
				repeats = append(repeats, current)
			}
		case letter == '}' && isPlain && len(repeats) > 1:
			repeats = repeats[:len(repeats)-1]
		case len(repeats) > 1 && (letter == '"' || letter == '\'' || letter == '\\' || letter == b.escape):
			isPlain = false
		}
		if size > maxExpanded {
			return fmt.Errorf("%w: the variables expand to more than %d MiB", sandbox.ErrLimit, maxExpanded>>20)
		}
	}
	return nil
}

// expandAll puts the variables in an instruction. RUN's command is left to its shell.
func (b *builder) expandAll(s *stage, command instructions.Command) error {
	if _, isArg := command.(*instructions.ArgCommand); isArg {
		return nil // each default may refer to the one before
	}
	if expandable, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		if err := expandable.Expand(b.expander(s)); err != nil {
			return err
		}
	}
	if expandable, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok {
		forHeredocs := shell.NewLex('\\')
		forHeredocs.SkipProcessQuotes = true
		return expandable.ExpandRaw(b.expanderWith(forHeredocs, s))
	}
	return nil
}

// declareArgs obeys ARG. A value comes from the options, or else from the default, or else from before the first stage.
func (b *builder) declareArgs(s *stage, command *instructions.ArgCommand) error {
	for _, arg := range command.Args {
		expand := b.expander(s)
		name, err := expand(arg.Key)
		if err != nil {
			return err
		}
		value, isSet := b.opts.Args[name]
		switch {
		case isSet:
		case arg.Value != nil:
			if value, err = expand(*arg.Value); err != nil {
				return err
			}
		default:
			if value, isSet = b.globalArgs[name]; !isSet {
				continue
			}
		}
		s.args[name] = value
	}
	return nil
}

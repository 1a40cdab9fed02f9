// Package ignore matches paths against patterns, as git does for .gitignore.
package ignore

import (
	"errors"
	"slices"
	"strings"
)

// A List is the patterns of one file. The zero value matches nothing.
type List struct {
	patterns         []pattern
	anyCase, negates bool
}

// A pattern is one parsed line.
type pattern struct {
	// parts has a glob or anyDepth for each name. inside matches everything below a path that parts matches.
	parts, inside              []string
	anchored, dirOnly, negated bool
}

const anyDepth = "**"

// Parse reads one pattern from each line. With anyCase, A to Z equal a to z.
func Parse(text string, anyCase bool) List {
	list := List{anyCase: anyCase}
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		line = trimSpaces(strings.TrimSuffix(strings.TrimSuffix(line, "\n"), "\r"))
		if line == "" || line[0] == '#' {
			continue
		}
		var p pattern
		line, p.negated = strings.CutPrefix(list.fold(line), "!")
		line, p.dirOnly = strings.CutSuffix(line, "/")
		p.anchored = strings.Contains(line, "/")
		p.parts = splitGlob(strings.TrimPrefix(line, "/"))
		for i, part := range p.parts {
			if len(part) > len(anyDepth) && strings.Trim(part, "*") == "" {
				p.parts[i] = anyDepth
			}
		}
		if last := len(p.parts) - 1; p.anchored && p.parts[last] == anyDepth {
			p.parts = append(p.parts, "*") // all inside a directory, but not the directory
		}
		p.inside = append(slices.Clone(p.parts), anyDepth, "*")
		list.patterns = append(list.patterns, p)
		list.negates = list.negates || p.negated
	}
	return list
}

// Check returns an error for a line that would silently match nothing.
func Check(line string) error {
	list := Parse(line, false)
	if len(list.patterns) != 1 || strings.ContainsAny(line, "\r\n") {
		return errors.New(`a pattern must be one line that is not blank or a comment; write \# for a leading #`)
	}
	for _, part := range list.patterns[0].parts {
		if part == "" || part == "." || part == ".." {
			return errors.New(`the pattern has an empty name, "." or ".."; write /NAME for a name at the top`)
		}
		if !wellFormed(part) {
			return errors.New("the pattern has a malformed [set], or ends in a backslash")
		}
	}
	return nil
}

// trimSpaces drops the trailing spaces that no backslash escapes.
func trimSpaces(line string) string {
	end := 0
	for i := 0; i < len(line); i++ {
		if line[i] == '\\' {
			i++
		} else if line[i] == ' ' {
			continue
		}
		end = min(i+1, len(line))
	}
	return line[:end]
}

// fold lowers the ASCII letters of text if the list ignores case.
func (l List) fold(text string) string {
	if !l.anyCase {
		return text
	}
	folded := []byte(text)
	for i, c := range folded {
		if 'A' <= c && c <= 'Z' {
			folded[i] = c - 'A' + 'a'
		}
	}
	return string(folded)
}

// Match finds the last pattern that fits path. decided says that there is one, and matched that it is not
// negated. Match does not consider the directories above the path.
func (l List) Match(path string, isDir bool) (matched, decided bool) {
	if len(l.patterns) == 0 {
		return false, false
	}
	return l.match(strings.Split(l.fold(path), "/"), isDir)
}

func (l List) match(names []string, isDir bool) (matched, decided bool) {
	for _, p := range slices.Backward(l.patterns) {
		if p.dirOnly && !isDir || !mayEndAlike(p.parts[len(p.parts)-1], names[len(names)-1]) {
			continue
		}
		if p.anchored && matchNames(p.parts, names) || !p.anchored && matchName(p.parts[0], names[len(names)-1]) {
			return !p.negated, true
		}
	}
	return false, false
}

// Covers reports whether the list matches a path, or a directory above it.
func (l List) Covers(path string, isDir bool) bool {
	if len(l.patterns) == 0 {
		return false
	}
	names := strings.Split(l.fold(path), "/")
	if !l.negates { // without negation each pattern needs one pass, rather than one for each directory
		return slices.ContainsFunc(l.patterns, func(p pattern) bool { return p.covers(names, isDir) })
	}
	for i := range names {
		if matched, _ := l.match(names[:i+1], isDir || i < len(names)-1); matched {
			return true
		}
	}
	return false
}

// covers reports whether p matches the path with these names, or a directory above it.
func (p pattern) covers(names []string, isDir bool) bool {
	if p.anchored {
		return (isDir || !p.dirOnly) && matchNames(p.parts, names) || matchNames(p.inside, names)
	}
	if p.dirOnly && !isDir {
		names = names[:len(names)-1]
	}
	return slices.ContainsFunc(names, func(name string) bool {
		return mayEndAlike(p.parts[0], name) && matchName(p.parts[0], name)
	})
}

// Unanchored returns the lines that mean the same in any directory.
func Unanchored(text string) string {
	var kept strings.Builder
	for line := range strings.Lines(strings.TrimPrefix(text, "\ufeff")) {
		list := Parse(line, false)
		if len(list.patterns) == 1 && (!list.patterns[0].anchored || strings.HasPrefix(line, "**/")) {
			kept.WriteString(strings.TrimRight(line, "\r\n") + "\n")
		}
	}
	return kept.String()
}

package search

import (
	"bytes"
	"regexp/syntax"
	"slices"
	"strings"
	"unicode/utf8"
)

// A hint is some texts, one of which each matching line has. To look for those is many times faster than to run a
// regular expression. With no texts, any line may match.
type hint struct {
	texts [][]byte
	// anyCase says that the texts are in lower case, and that a line's letters are to be made so.
	anyCase bool
	lowered []byte
	// next has the last place at which each text was found in the present buffer.
	next []int
}

// maxHints bounds the texts, each of which costs a pass.
const maxHints = 16

// hintFor takes a valid expression.
func hintFor(expression string) hint {
	parsed, _ := syntax.Parse(expression, syntax.Perl)
	var h hint
	literals := requiredLiterals(parsed)
	h.anyCase = slices.ContainsFunc(literals, func(l literal) bool { return l.anyCase })
	for _, l := range literals {
		text := []byte(l.text)
		if h.anyCase {
			lowerASCII(text)
		}
		h.texts = append(h.texts, text)
	}
	h.next = make([]int, len(h.texts))
	return h
}

type literal struct {
	text    string
	anyCase bool
}

// requiredLiterals returns literals of which each match of re has one, or nil.
func requiredLiterals(re *syntax.Regexp) (required []literal) {
	switch re.Op { //nolint:exhaustive // the others require none
	case syntax.OpLiteral:
		return literalOf(re)
	case syntax.OpCapture, syntax.OpPlus:
		return requiredLiterals(re.Sub[0])
	case syntax.OpConcat:
		for _, part := range re.Sub {
			if found := requiredLiterals(part); shortest(found) > shortest(required) {
				required = found
			}
		}
	case syntax.OpAlternate:
		for _, choice := range re.Sub {
			found := requiredLiterals(choice)
			if found == nil || len(required)+len(found) > maxHints {
				return nil
			}
			required = append(required, found...)
		}
	}
	return required
}

// literalOf returns the longest part of a literal that can be found by its bytes.
func literalOf(re *syntax.Regexp) []literal {
	anyCase := re.Flags&syntax.FoldCase != 0
	// An expression finds U+FFFD in any bytes that are not UTF-8. Of the ASCII letters, K and S have a third case.
	isAwkward := func(r rune) bool {
		return r == utf8.RuneError || anyCase && (r >= utf8.RuneSelf || strings.ContainsRune("kKsS", r))
	}
	parts := strings.FieldsFunc(string(re.Rune), isAwkward)
	if len(parts) == 0 {
		return nil
	}
	return []literal{{slices.MaxFunc(parts, func(a, b string) int { return len(a) - len(b) }), anyCase}}
}

func shortest(literals []literal) int {
	if len(literals) == 0 {
		return 0
	}
	return len(slices.MinFunc(literals, func(a, b literal) int { return len(a.text) - len(b.text) }).text)
}

func lowerASCII(text []byte) {
	for i, letter := range text {
		text[i] = lowerCase[letter]
	}
}

// lowerCase is a table, since a branch for each byte would take several times as long.
var lowerCase = func() (table [256]byte) {
	for letter := range table {
		table[letter] = byte(letter)
		if 'A' <= letter && letter <= 'Z' {
			table[letter] += 'a' - 'A'
		}
	}
	return table
}()

// prepare returns text in the form that nextLine takes, with the same offsets.
func (h *hint) prepare(text []byte) []byte {
	for i := range h.next {
		h.next[i] = -1
	}
	if !h.anyCase {
		return text
	}
	h.lowered = append(h.lowered[:0], text...)
	lowerASCII(h.lowered)
	return h.lowered
}

// nextLine returns the start of the first line, from the one at start on, that may match, or else -1.
func (h *hint) nextLine(text []byte, start int) int {
	if len(h.texts) == 0 {
		return start
	}
	for i, wanted := range h.texts {
		if h.next[i] >= start {
			continue
		}
		h.next[i] = len(text)
		if at := bytes.Index(text[start:], wanted); at >= 0 {
			h.next[i] = start + at
		}
	}
	first := slices.Min(h.next)
	if first == len(text) {
		return -1
	}
	return start + bytes.LastIndexByte(text[start:first], '\n') + 1
}

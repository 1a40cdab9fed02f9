// Package printable makes untrusted text safe to put in an error or a log.
package printable

import (
	"math"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"
)

const maxLength = 2048

// Line returns the start of text as one line, with all that a terminal would
// act on escaped.
func Line(text string) string { return escape(strings.TrimSpace(text), maxLength) }

// Whole is like [Line], but keeps all of text, its outer spaces included. It is for text that a person is to approve.
func Whole(text string) string { return escape(text, math.MaxInt) }

// escape cuts its result once that has limit bytes.
func escape(text string, limit int) string {
	var line strings.Builder
	for text != "" {
		if line.Len() >= limit {
			return line.String() + "..."
		}
		r, size := utf8.DecodeRuneInString(text)
		if unicode.IsPrint(r) && r != utf8.RuneError {
			line.WriteRune(r)
		} else {
			quoted := strconv.QuoteToASCII(text[:size])
			line.WriteString(quoted[1 : len(quoted)-1])
		}
		text = text[size:]
	}
	return line.String()
}

// Lines is like [Line] for text whose line breaks and indentation are wanted.
func Lines(text string) string {
	var lines []string
	for line := range strings.Lines(text) {
		lines = append(lines, line[:len(line)-len(strings.TrimLeft(line, " "))]+Line(line))
	}
	return strings.Join(lines, "\n")
}

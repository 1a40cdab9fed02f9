package search

import (
	"bytes"
	"context"
	"io"
	"io/fs"
	"regexp"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

const (
	// bufferSize is how much of a file is searched at once. A longer line is searched in parts.
	bufferSize = 1 << 20
	// MaxText bounds [provider.Match.Text].
	MaxText = 2000
)

// A scanner searches one file after another.
type scanner struct {
	search  provider.Search
	pattern *regexp.Regexp
	hint    hint
	buf     []byte

	// The rest is about the present file. lastSent is the number of the last line that was passed on, and contextLeft
	// counts the lines after that one which are still to be.
	send                  func(provider.Match) error
	lastSent, contextLeft int
}

// newScanner takes a search that has been checked.
func newScanner(s provider.Search) *scanner {
	return &scanner{search: s, pattern: regexp.MustCompile(s.Text), hint: hintFor(s.Text), buf: make([]byte, bufferSize)}
}

func (s *scanner) scanFile(ctx context.Context, w *walker, j job) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	file, _, err := fileops.OpenRegular(w.fsys, w.pathOf(j.name))
	if err != nil {
		return err
	}
	defer file.Close()
	return s.scan(ctx, file, func(m provider.Match) error {
		m.Path = j.name
		return send(ctx, j.matches, m)
	})
}

// scan passes on the matching lines of r, with their context.
func (s *scanner) scan(ctx context.Context, r io.Reader, send func(provider.Match) error) error {
	s.send, s.lastSent, s.contextLeft = send, 0, 0
	// The buffer starts with lines that are kept as context. The first line that is new starts at from, and has that
	// number.
	var held, from int
	for number := 1; ctx.Err() == nil; {
		n, readErr := tree.Fill(r, s.buf[held:])
		text := s.buf[:held+n]
		if bytes.IndexByte(text[held:], 0) >= 0 {
			return nil
		}
		end := len(text)
		if lineEnd := bytes.LastIndexByte(text, '\n') + 1; readErr == nil && lineEnd > from {
			end = lineEnd
		}
		if err := s.scanLines(text[:end], from, number); err != nil || readErr != nil {
			return err
		}
		number += bytes.Count(text[from:end], newline)
		keep := max(startOfLinesBefore(text, end, s.search.Context), min(end, bufferSize/2))
		held, from = copy(s.buf, text[keep:]), end-keep
	}
	return ctx.Err()
}

var newline = []byte("\n")

// startOfLinesBefore returns the start of the line that lies count lines before the one at start, or else 0.
func startOfLinesBefore(text []byte, start, count int) int {
	for ; count > 0 && start > 0; count-- {
		start = bytes.LastIndexByte(text[:start-1], '\n') + 1
	}
	return start
}

// lineAt returns the line that starts at start, without its ending, and the start of the next.
func lineAt(text []byte, start int) (line []byte, next int) {
	line, rest, _ := bytes.Cut(text[start:], newline)
	return bytes.TrimSuffix(line, []byte("\r")), len(text) - len(rest)
}

// scanLines searches the lines of text from start on, the first of which has that number.
func (s *scanner) scanLines(text []byte, start, number int) error {
	hinted := s.hint.prepare(text)
	for start < len(text) {
		if s.contextLeft == 0 {
			candidate := s.hint.nextLine(hinted, start)
			if candidate < 0 {
				return nil
			}
			number += bytes.Count(text[start:candidate], newline)
			start = candidate
		}
		line, next := lineAt(text, start)
		var err error
		switch {
		case s.pattern.Match(line):
			err = s.sendMatch(text, start, number)
		case s.contextLeft > 0:
			s.contextLeft--
			err = s.sendLine(line, number, true)
		}
		if err != nil {
			return err
		}
		start = next
		number++
	}
	return nil
}

// sendMatch passes on the line at start, after the context before it.
func (s *scanner) sendMatch(text []byte, start, number int) error {
	at := startOfLinesBefore(text, start, min(s.search.Context, number-s.lastSent-1))
	for n := number - bytes.Count(text[at:start], newline); at <= start; n++ {
		line, next := lineAt(text, at)
		if err := s.sendLine(line, n, at < start); err != nil {
			return err
		}
		at = next
	}
	if s.search.FirstOnly {
		return fs.SkipAll
	}
	s.contextLeft = s.search.Context
	return nil
}

func (s *scanner) sendLine(line []byte, number int, isContext bool) error {
	s.lastSent = number
	return s.send(provider.Match{Line: number, Text: string(line[:min(len(line), MaxText)]), IsContext: isContext})
}

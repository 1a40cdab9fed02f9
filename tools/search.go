package tools

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"github.com/bmatcuk/doublestar/v4"

	"github.com/sandbox/sandbox"
)

// maxLineShown bounds a line in the reply of grep, since one of minified code could take all of the room.
const maxLineShown = 400

type globInput struct {
	Pattern string `json:"pattern" jsonschema:"* and ? match within a name, ** any directories, and {a,b} either"`
	Path    string `json:"path,omitempty" jsonschema:"the directory to look in; the default is the working directory"`
	All     bool   `json:"include_ignored,omitempty" jsonschema:"also look in .git, and in what git ignores"`
}

// glob is the tool glob.
func glob(ctx context.Context, files sandbox.Files, in globInput, r *reply) error {
	top, pattern := doublestar.SplitPattern(in.Pattern) // so that a pattern may start with / or ..
	if !path.IsAbs(top) {
		top = path.Join(in.Path, top)
	}
	matches, hasMore, err := files.Search(ctx, top, sandbox.Search{Names: cmp.Or(pattern, "*"), All: in.All})
	if err != nil && (!errors.Is(err, fs.ErrNotExist) || top == path.Join(in.Path, ".")) {
		return err
	}
	var lines []string
	for _, m := range matches {
		line := quoteIfNeeded(path.Join(top, m.Path))
		if m.IsDir {
			line += "/"
		}
		lines = append(lines, line)
	}
	r.addMatches(lines, hasMore, in.All)
	return nil
}

type grepInput struct {
	Pattern    string `json:"pattern" jsonschema:"a regular expression for one line, in RE2's syntax"`
	Path       string `json:"path,omitempty" jsonschema:"a file or a directory; the default is the working directory"`
	Glob       string `json:"glob,omitempty" jsonschema:"only the files with such a name, as in *.go or src/**/*.ts"`
	IgnoreCase bool   `json:"ignore_case,omitempty" jsonschema:"let letters match in either case"`
	Context    int    `json:"context,omitempty" jsonschema:"how many lines to show before and after each match"`
	FilesOnly  bool   `json:"files_only,omitempty" jsonschema:"show only the names of the files that match"`
	All        bool   `json:"include_ignored,omitempty" jsonschema:"also look in .git, and in what git ignores"`
}

func (in grepInput) search() sandbox.Search {
	s := sandbox.Search{Text: in.Pattern, Names: in.Glob, Context: in.Context, FirstOnly: in.FilesOnly, All: in.All}
	if in.IgnoreCase {
		s.Text = "(?i)" + s.Text
	}
	if in.Glob != "" && !strings.Contains(in.Glob, "/") { // as for ripgrep, it is then for a name at any depth
		s.Names = "**/" + in.Glob
	}
	if in.FilesOnly {
		s.Context = 0
	}
	return s
}

// grep is the tool grep. Its lines have the form of the program's.
func grep(ctx context.Context, files sandbox.Files, in grepInput, r *reply) error {
	if in.Pattern == "" {
		return errors.New("the pattern is empty; to find files by name, use glob")
	}
	matches, hasMore, err := files.Search(ctx, cmp.Or(in.Path, "."), in.search())
	if err != nil {
		return err
	}
	var lines []string
	for _, m := range matches {
		name := quoteIfNeeded(path.Join(in.Path, m.Path))
		text := m.Text
		if len(text) > maxLineShown {
			text = text[:runeStart(text, maxLineShown)] + " [...]"
		}
		switch {
		case in.FilesOnly:
			lines = append(lines, name)
		case m.IsContext:
			lines = append(lines, fmt.Sprintf("%s-%d-%s", name, m.Line, text))
		default:
			lines = append(lines, fmt.Sprintf("%s:%d:%s", name, m.Line, text))
		}
	}
	r.addMatches(lines, hasMore, in.All)
	return nil
}

// addMatches shows the first lines, as many as fit.
func (r *reply) addMatches(lines []string, hasMore, includesIgnored bool) {
	room := r.room
	for i, line := range lines {
		if room -= len(line) + 1; room < 0 {
			lines, hasMore = lines[:i], true
			break
		}
	}
	r.add("", strings.Join(lines, "\n"), 0)
	switch {
	case hasMore:
		r.note("[More matches are left out. Narrow the pattern or the path.]")
	case len(lines) == 0 && includesIgnored:
		r.note("Nothing matches.")
	case len(lines) == 0:
		r.note("Nothing matches, outside of what git ignores.")
	}
}

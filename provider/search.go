package provider

import "context"

// Searcher may be implemented by [Files].
type Searcher interface {
	// Search calls found for each match under path, in the order of a depth-first walk by name, until found fails.
	Search(ctx context.Context, path string, s Search, found func(Match) error) error
}

// A Search finds files by their names, or lines in them. It follows no symbolic link below its top, and passes over
// what it cannot read.
type Search struct {
	// Names, if set, is a pattern for the path below the top, such as "**/*.{go,md}".
	Names string
	// Text, if set, is a regular expression, in the syntax of package regexp, for one line. A file that has a NUL byte
	// is not searched from there on.
	Text string
	// Context is how many lines before and after each matching one come with it.
	Context int
	// FirstOnly stops at each file's first matching line.
	FirstOnly bool
	// All also searches .git, and what .gitignore files name.
	All bool
	// Max bounds the matches. The default is 1,000, and the most 100,000.
	Max int
}

// A Match is a file or, in a search for text, one of its lines.
type Match struct {
	// Path is relative to the top of the search. It is "." if that is the file itself.
	Path  string
	IsDir bool
	// Line counts from 1. Text has the start of the line, up to 2,000 bytes, without its ending.
	Line int
	Text string
	// IsContext says that the line is only near one that matches.
	IsContext bool
}

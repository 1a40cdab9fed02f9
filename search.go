package sandbox

import (
	"cmp"
	"context"
	"errors"
	"io/fs"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/search"
	"github.com/sandbox/sandbox/provider"
)

type (
	// A Search finds files by their names, or lines in them.
	Search = provider.Search
	// A Match is a file or a line that a [Search] has found.
	Match = provider.Match
)

const (
	defaultMaxMatches = 1000
	mostMatches       = 100_000
)

// Search looks through the file or directory at path. The agent does that, so it needs nothing in the image. hasMore
// says that [Search.Max] has left some matches out.
func (f Files) Search(ctx context.Context, path string, s Search) (matches []Match, hasMore bool, _ error) {
	if s.Max < 0 || s.Max > mostMatches {
		return nil, false, errs.Invalidf("search", "the most matches must be from 0 to %d", mostMatches)
	}
	most := cmp.Or(s.Max, defaultMaxMatches)
	s.Max = most + 1
	err := f.search(ctx, path, s, func(m Match) error {
		if len(matches) > most { // the guest may not have stopped
			return fs.SkipAll
		}
		matches = append(matches, m)
		return nil
	})
	if err != nil && !errors.Is(err, fs.SkipAll) {
		return nil, false, err
	}
	return matches[:min(len(matches), most)], len(matches) > most, nil
}

// search passes the gate if it reads contents, as Open does, and otherwise does not, as List does not.
func (f Files) search(ctx context.Context, path string, s Search, found func(Match) error) error {
	if err := search.Check(s); err != nil {
		return errs.Invalid("search", err)
	}
	run := func(files provider.Files, found func(Match) error) error {
		searcher, ok := files.(provider.Searcher)
		if !ok {
			return errors.ErrUnsupported
		}
		return searcher.Search(ctx, path, s, found)
	}
	if s.Text == "" {
		return f.run("search", func(files provider.Files) error { return run(files, found) }, path)
	}
	action := audit.Action{Op: "search", Path: path, Args: []string{s.Text, s.Names}}
	return f.runGated(ctx, action, func(files provider.Files, receipt *gate.Receipt) error {
		return run(files, func(m Match) error {
			receipt.Sent.Add(int64(len(m.Text)))
			return found(m)
		})
	}, path)
}

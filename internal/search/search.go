// Package search implements [provider.Searcher] once, for the agent and for wasm.
package search

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"runtime"

	"github.com/bmatcuk/doublestar/v4"
	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/provider"
)

const (
	// MaxContext bounds [provider.Search.Context].
	MaxContext = 100
	// maxReaders bounds the files that are read at once, each of which takes a buffer.
	maxReaders = 4
	// maxAhead bounds the files that have been found and whose matches have not been passed on.
	maxAhead = 64
)

// Check refuses a search that makes no sense.
func Check(s provider.Search) error {
	if !doublestar.ValidatePattern(s.Names) {
		return fmt.Errorf("%w: %.200q is not a pattern for names", fs.ErrInvalid, s.Names)
	}
	if s.Context < 0 || s.Context > MaxContext {
		return fmt.Errorf("%w: the context must be from 0 to %d lines", fs.ErrInvalid, MaxContext)
	}
	if _, err := regexp.Compile(s.Text); err != nil {
		return fmt.Errorf("%w: %w", fs.ErrInvalid, err)
	}
	return nil
}

// Run searches the file or directory at top. It stops after s.Max matches.
func Run(
	ctx context.Context, files fileops.Files, top string, s provider.Search, found func(provider.Match) error,
) error {
	if err := Check(s); err != nil {
		return err
	}
	left := s.Max
	counted := func(m provider.Match) error {
		if err := found(m); err != nil {
			return err
		}
		if left--; left <= 0 {
			return fs.SkipAll
		}
		return nil
	}
	w := &walker{fsys: files.FS, top: files.Abs(top), search: s}
	var err error
	if s.Text == "" {
		err = w.walk(ctx, func(name string, mode fs.FileMode) error {
			return counted(provider.Match{Path: name, IsDir: mode.IsDir()})
		})
	} else {
		err = grep(ctx, w, counted)
	}
	if errors.Is(err, fs.SkipAll) {
		return nil
	}
	return err
}

// A job is one file to search. Its reader closes matches.
type job struct {
	name    string
	matches chan provider.Match
}

// grep reads several files at once, and passes on their matches in the order of the walk.
func grep(ctx context.Context, w *walker, found func(provider.Match) error) error {
	group, ctx := errgroup.WithContext(ctx)
	toRead, inOrder := make(chan job, maxAhead), make(chan job, maxAhead)
	group.Go(func() error {
		defer close(toRead)
		defer close(inOrder)
		return w.walk(ctx, func(name string, mode fs.FileMode) error {
			if !mode.IsRegular() {
				return nil
			}
			j := job{name, make(chan provider.Match, 16)}
			toRead <- j // the readers go on until the walk has ended
			return send(ctx, inOrder, j)
		})
	})
	for range min(runtime.GOMAXPROCS(0), maxReaders) {
		group.Go(func() error {
			s := newScanner(w.search)
			for j := range toRead {
				_ = s.scanFile(ctx, w, j) // a file that cannot be read is passed over
				close(j.matches)
			}
			return nil
		})
	}
	group.Go(func() error {
		for j := range inOrder {
			for m := range j.matches {
				if err := found(m); err != nil {
					return err
				}
			}
		}
		return ctx.Err()
	})
	return group.Wait()
}

func send[T any](ctx context.Context, to chan<- T, value T) error {
	select {
	case to <- value:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

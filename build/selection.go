package build

import (
	"context"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/moby/patternmatcher"
	"github.com/opencontainers/go-digest"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/built"
)

// A selection is the files that some patterns pick from the context or an image.
type selection struct {
	in files
	// matches are the names that the patterns have matched, before their links are followed.
	matches []match
	// excluded is nil if nothing below those is left out.
	excluded *patternmatcher.PatternMatcher
	// hasParents says that the directories above the matches are copied too.
	hasParents bool
}

// A match is one name, with the pattern that it came from.
type match struct{ name, pattern string }

// selectFiles matches patterns. One without a wildcard must match.
func selectFiles(ctx context.Context, in files, patterns, exclude []string) (s selection, err error) {
	s.in = in
	if len(exclude) > 0 {
		if s.excluded, err = patternmatcher.New(exclude); err != nil {
			return s, err
		}
	}
	g := &globber{in: in}
	for _, pattern := range patterns {
		names, err := g.glob(ctx, pattern)
		if err != nil {
			return s, err
		}
		if len(names) == 0 && !hasWildcard(pattern) {
			return s, notFound(in, pattern)
		}
		for _, name := range names {
			s.matches = append(s.matches, match{name, pattern})
		}
	}
	return s, nil
}

func notFound(in files, name string) error {
	if _, isContext := in.(contextFiles); isContext {
		return fmt.Errorf("%w: %.200q is not in the context, is ignored, or leads out of it", sandbox.ErrInvalid, name)
	}
	return fmt.Errorf("%w: %.200q is not in that image", sandbox.ErrInvalid, name)
}

// An item is one of the files of a match.
type item struct {
	file
	// source is its name in the selection's files. below is its name under the match, or "." for the match itself.
	source, below string
}

// walk calls visit for a match, whose own links it follows, and then for all that is in it.
func (s selection) walk(ctx context.Context, m match, visit func(item) error) error {
	source, err := resolve(s.in, m.name)
	if err != nil {
		return err
	}
	top, err := s.in.lstat(source)
	if isAbsent(err) {
		return notFound(s.in, m.name)
	}
	if err != nil {
		return err
	}
	if !top.Mode.IsDir() && s.isExcluded(path.Base(m.name)) {
		return nil
	}
	return s.walkFrom(ctx, item{top, source, "."}, visit)
}

// lookUp returns the file that a name leads to.
func (s selection) lookUp(name string) (file, error) {
	resolved, err := resolve(s.in, name)
	if err != nil {
		return file{}, err
	}
	return s.in.lstat(resolved)
}

func (s selection) isExcluded(name string) bool {
	if s.excluded == nil {
		return false
	}
	isMatch, _ := s.excluded.MatchesOrParentMatches(name) // New has checked the patterns
	return isMatch
}

func (s selection) walkFrom(ctx context.Context, it item, visit func(item) error) error {
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if it.below == "." || !s.isExcluded(it.below) {
		if err := visit(it); err != nil {
			return err
		}
	} else if !s.excluded.Exclusions() {
		return nil
	}
	if !it.Mode.IsDir() {
		return nil
	}
	if strings.Count(it.below, "/") >= maxDepth {
		return fmt.Errorf("%w: %.100q is more than %d directories deep", sandbox.ErrLimit, it.source, maxDepth)
	}
	names, err := s.in.list(it.source)
	for _, name := range names {
		child := item{source: path.Join(it.source, name), below: path.Join(it.below, name)}
		var err error
		if child.file, err = s.in.lstat(child.source); isAbsent(err) {
			continue
		}
		if err != nil {
			return err
		}
		if err := s.walkFrom(ctx, child, visit); err != nil {
			return err
		}
	}
	return err
}

// hash returns a digest of the selected names and modes, and of whatever else describe writes about each file.
func (s selection) hash(ctx context.Context, describe func(io.Writer, item) error) (digest.Digest, error) {
	digester := digest.Canonical.Digester()
	for _, m := range s.matches {
		fmt.Fprintf(digester.Hash(), "%q\n", m)
		for dir := path.Dir(m.name); s.hasParents && dir != "."; dir = path.Dir(dir) {
			parent, err := s.lookUp(dir)
			if err != nil {
				return "", err
			}
			fmt.Fprintln(digester.Hash(), parent.Mode)
		}
		err := s.walk(ctx, m, func(it item) error {
			fmt.Fprintf(digester.Hash(), "%q %d %q\n", it.below, it.Mode, it.Target)
			return describe(digester.Hash(), it)
		})
		if err != nil {
			return "", err
		}
	}
	return digester.Digest(), nil
}

// contents returns a digest of all that matters of the selected files. Their times do not.
func (s selection) contents(ctx context.Context) (digest.Digest, error) {
	buffer := make([]byte, 256<<10)
	return s.hash(ctx, func(w io.Writer, it item) error {
		if !it.Mode.IsRegular() {
			return nil
		}
		opened, err := s.in.open(it.source)
		if err != nil {
			return err
		}
		defer opened.Close()
		xattrs, err := userXattrs(opened)
		if err != nil {
			return err
		}
		fmt.Fprintf(w, "%d %q\n", it.info.Size(), xattrs)
		_, err = io.CopyBuffer(w, io.LimitReader(opened, it.info.Size()), buffer)
		return err
	})
}

// stamps returns a digest that changes whenever one of the selected files does, without reading them. isSettled is
// false if one changed so recently that another change might leave its time as it is.
func (s selection) stamps(ctx context.Context) (_ digest.Digest, isSettled bool, _ error) {
	began := time.Now()
	isSettled = true
	stamps, err := s.hash(ctx, func(w io.Writer, it item) error {
		if !it.Mode.IsRegular() {
			return nil
		}
		inode, changed := changeStamp(it.info)
		tick := 20 * time.Millisecond
		if changed.Nanosecond() == 0 { // some filesystems count in seconds
			tick = 2 * time.Second
		}
		isSettled = isSettled && changed.Before(began.Add(-tick))
		_, err := fmt.Fprintln(w, inode, it.info.Size(), changed.UnixNano(), it.ModTime.UnixNano())
		return err
	})
	return stamps, isSettled, err
}

// cachedByContext is cached for a step that reads some of the context. Files that have not been touched since an
// earlier build are not read again.
func (j *job) cachedByContext(
	ctx context.Context, inputs any, selections []selection, produce func() (built.Step, error),
) (built.Step, error) {
	stampAll := func() (all []digest.Digest, isSettled bool, _ error) {
		isSettled = true
		for _, s := range selections {
			stamps, isOwnSettled, err := s.stamps(ctx)
			if err != nil {
				return nil, false, err
			}
			all = append(all, stamps)
			isSettled = isSettled && isOwnSettled
		}
		return all, isSettled, nil
	}
	before, isSettled, err := stampAll()
	if err != nil {
		return built.Step{}, err
	}
	quickKey := j.key("stamps", inputs, before)
	if result, found := j.findCached(quickKey); found {
		return result, nil
	}
	var contents []digest.Digest
	for _, s := range selections {
		sum, err := s.contents(ctx)
		if err != nil {
			return built.Step{}, err
		}
		contents = append(contents, sum)
	}
	key := j.key("contents", inputs, contents)
	result, found := j.findCached(key)
	if !found {
		if result, err = produce(); err != nil {
			return built.Step{}, err
		}
	}
	// If a file has changed meanwhile, neither key says what the result was made from.
	if after, _, err := stampAll(); err != nil || !slices.Equal(before, after) {
		return result, nil //nolint:nilerr // the result is only not cached
	}
	if err := j.store.PutStep(key, result); err != nil || !isSettled {
		return result, err
	}
	return result, j.store.PutStep(quickKey, result)
}

package build

import (
	"cmp"
	"context"
	"fmt"
	"path"
	"strings"

	"github.com/sandbox/sandbox"
)

// maxVisited bounds the names that one instruction's patterns look at. Links can make those many more than there are
// files.
const maxVisited = 1 << 20

// A globber matches the patterns of one instruction.
type globber struct {
	in      files
	visited int
}

// glob returns the names that a pattern matches, as they are spelt before their links are followed. "**" matches any
// number of directories.
func (g *globber) glob(ctx context.Context, pattern string) ([]string, error) {
	if err := checkName(pattern); err != nil {
		return nil, err
	}
	matches := []string{"."}
	for element := range strings.SplitSeq(relative(pattern), "/") {
		var next []string
		for _, dir := range matches {
			found, err := g.globIn(ctx, dir, element)
			if err != nil {
				return nil, err
			}
			next = append(next, found...)
		}
		matches = next
	}
	return matches, nil
}

func hasWildcard(pattern string) bool { return strings.ContainsAny(pattern, "*?[") }

// globIn is glob for one element in one directory.
func (g *globber) globIn(ctx context.Context, dir, element string) (matches []string, _ error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	resolved, err := resolve(g.in, dir)
	if err != nil {
		return nil, err
	}
	if found, err := g.in.lstat(resolved); err != nil || !found.Mode.IsDir() {
		return nil, nil //nolint:nilerr // nothing matches there
	}
	names := []string{element}
	if hasWildcard(element) {
		if names, err = g.in.list(resolved); err != nil {
			return nil, err
		}
	}
	if g.visited += 1 + len(names); g.visited > maxVisited {
		return nil, fmt.Errorf("%w: the wildcards look at more than %d names", sandbox.ErrLimit, maxVisited)
	}
	if element == "**" {
		matches = []string{dir}
	}
	for _, name := range names {
		isMatch, badPattern := path.Match(element, name)
		if !isMatch && badPattern == nil && name != element {
			continue
		}
		found, err := g.in.lstat(path.Join(resolved, name))
		if isAbsent(err) {
			continue
		}
		switch {
		case err != nil || badPattern != nil && name != element:
			return nil, cmp.Or(err, badPattern)
		case element == "**" && found.Mode.IsDir():
			below, err := g.globIn(ctx, path.Join(dir, name), element)
			if err != nil {
				return nil, err
			}
			matches = append(matches, below...)
		case element != "**":
			matches = append(matches, path.Join(dir, name))
		}
	}
	return matches, nil
}

package workspace

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// maxComparedIgnoreFile bounds the size of a .gitignore whose patterns are tried. A longer file is assumed to
// uncover everything.
const maxComparedIgnoreFile = 64 << 10

// An uncoverError names a path that a change uncovers: git ignored the path, and the next capture or commit
// might now take it in.
type uncoverError string

func (e uncoverError) Error() string {
	return fmt.Sprintf("workspace: needs approval, since git may no longer ignore %.256q", string(e))
}

func (uncoverError) Unwrap() error { return ErrNeedsApproval }

// markUncovering makes a change to a .gitignore need approval if it uncovers a path that was left out. Each
// file is checked alone, so skipping other files changes nothing.
func (c *Changes) markUncovering(ctx context.Context, forest merkle.Forest) error {
	ignored := c.ignoredByDir()
	for _, ch := range c.list {
		pairs := [][2]side{{ch.old, ch.current}}
		if ch.Op == Renamed {
			pairs = [][2]side{{ch.old, {}}, {{}, ch.current}}
		}
		for _, pair := range pairs {
			name := max(pair[0].path, pair[1].path)
			if ch.fixedRefusal != nil || path.Base(foldPath(name)) != ignoreFile {
				continue
			}
			found, err := c.uncovered(ctx, forest, pair, path.Dir(name), ignored)
			if err != nil {
				return err
			}
			if found != "" {
				ch.NeedsApproval = true
				ch.approvalReason = uncoverError(found)
			}
		}
	}
	return nil
}

// ignoredByDir lists, for each directory, its entries that were ignored or hold something that was.
func (c *Changes) ignoredByDir() map[string][]string {
	entries := map[string][]string{}
	seen := map[string]bool{".": true}
	for _, left := range c.workspace.record.LeftOut {
		for name := left.Path; left.Reason == Ignored && !seen[name]; name = path.Dir(name) {
			entries[path.Dir(name)] = append(entries[path.Dir(name)], name)
			seen[name] = true
		}
	}
	return entries
}

// uncovered returns a path that the old side of the .gitignore in dir ignores more strongly than the new side
// does, or "". ignored is the result of ignoredByDir.
func (c *Changes) uncovered(
	ctx context.Context, forest merkle.Forest, pair [2]side, dir string, ignored map[string][]string,
) (string, error) {
	queue := slices.Clone(ignored[dir])
	if len(queue) == 0 {
		return "", nil
	}
	var lists [2]ignore.List
	for i, s := range pair {
		if s.size() > maxComparedIgnoreFile {
			return queue[0], nil
		}
		var text strings.Builder
		if err := forest.Copy(ctx, &text, s.node); err != nil { // a link copies as empty, and git does not follow it
			return "", err
		}
		lists[i] = ignore.Parse(text.String(), c.workspace.record.Ignores["."][0].AnyCase)
	}
	for ; len(queue) > 0 && ctx.Err() == nil; queue = append(queue[1:], ignored[queue[0]]...) {
		name := below(dir, queue[0])
		isDir := len(ignored[queue[0]]) > 0 || c.workspace.record.IgnoredDirs[queue[0]]
		if ignoreRank(lists[1].Match(name, isDir)) < ignoreRank(lists[0].Match(name, isDir)) {
			return queue[0], nil
		}
	}
	return "", ctx.Err()
}

// ignoreRank orders the results of [ignore.List.Match]: -1 for a negated match, 0 for no match, and 1 for ignored.
func ignoreRank(matched, decided bool) int {
	switch {
	case matched:
		return 1
	case decided:
		return -1
	}
	return 0
}

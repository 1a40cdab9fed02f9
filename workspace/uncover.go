package workspace

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/alias"
	"github.com/sandbox/sandbox/internal/git/ignore"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// maxWeighed bounds the patterns that are tried. A longer file is taken to uncover all.
const maxWeighed = 64 << 10

// An uncoverError names an ignored path that the next capture, or the next commit, might take in.
type uncoverError string

func (e uncoverError) Error() string {
	return fmt.Sprintf("needs approval, since git may no longer ignore %.256q", string(e))
}

func (uncoverError) Unwrap() error { return ErrNeedsApproval }

// markUncovering has a change to a .gitignore need approval if it lets go of a path
// that was left out. It weighs each file alone, so skipping others changes nothing.
func (c *Changes) markUncovering(ctx context.Context, forest merkle.Forest) error {
	ignored := c.ignoredByDir()
	for _, ch := range c.list {
		pairs := [][2]side{{ch.old, ch.current}}
		if ch.Op == Renamed {
			pairs = [][2]side{{ch.old, {}}, {{}, ch.current}}
		}
		for _, pair := range pairs {
			name := max(pair[0].path, pair[1].path)
			if ch.barred != nil || path.Base(alias.Path(name)) != ignoreFile {
				continue
			}
			found, err := c.uncovered(ctx, forest, pair, path.Dir(name), ignored)
			if err != nil {
				return err
			}
			if found != "" {
				ch.NeedsApproval, ch.unapproved = true, uncoverError(found)
			}
		}
	}
	return nil
}

// ignoredByDir lists, for each directory, its entries that were ignored or hold something that was.
func (c *Changes) ignoredByDir() map[string][]string {
	entries, seen := map[string][]string{}, map[string]bool{".": true}
	for _, left := range c.workspace.record.LeftOut {
		for name := left.Path; left.Reason == Ignored && !seen[name]; name = path.Dir(name) {
			entries[path.Dir(name)], seen[name] = append(entries[path.Dir(name)], name), true
		}
	}
	return entries
}

func (c *Changes) uncovered(ctx context.Context, forest merkle.Forest, pair [2]side, dir string, ignored map[string][]string) (string, error) {
	queue := slices.Clone(ignored[dir])
	if len(queue) == 0 {
		return "", nil
	}
	var lists [2]ignore.List
	for i, s := range pair {
		if s.size() > maxWeighed {
			return queue[0], nil
		}
		var text strings.Builder
		if err := forest.Copy(ctx, &text, s.node); err != nil { // nothing of a link, which git does not follow
			return "", err
		}
		lists[i] = ignore.Parse(text.String(), c.workspace.record.Ignores["."][0].AnyCase)
	}
	for ; len(queue) > 0 && ctx.Err() == nil; queue = append(queue[1:], ignored[queue[0]]...) {
		name, isDir := below(dir, queue[0]), len(ignored[queue[0]]) > 0 || c.workspace.record.IgnoredDirs[queue[0]]
		if firmness(lists[1].Match(name, isDir)) < firmness(lists[0].Match(name, isDir)) {
			return queue[0], nil
		}
	}
	return "", ctx.Err()
}

// firmness orders one file's verdicts: to take in, to leave it to others, to ignore.
func firmness(matched, decided bool) int {
	switch {
	case matched:
		return 1
	case decided:
		return -1
	}
	return 0
}

package workspace

import (
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

const (
	maxHops = 40
	// maxFollowed bounds the bytes of the targets that following all of a tree's links may take.
	maxFollowed = 16 << 20
)

// checkLinks follows every link in the tree, since a change can redirect a link that was there before. If a
// link leads where it must not, the changes on its way are refused.
func (l *layout) checkLinks(ctx context.Context, changes []*change) error {
	if !slices.ContainsFunc(changes, func(ch *change) bool { return ch.old.isLink() || ch.current.isLink() }) {
		return nil
	}
	for queue := []*layoutEntry{l.top}; len(queue) > 0; queue = queue[1:] {
		if err := ctx.Err(); err != nil {
			return err
		}
		switch p := queue[0]; {
		case p.gone, path.Base(p.path) == gitName:
		case p.target != "":
			l.checkLink(p)
			if l.followed > maxFollowed {
				return fmt.Errorf("%w: the links may lead through %d MiB of targets in all", ErrLimit, maxFollowed>>20)
			}
		default:
			for _, lookalikes := range l.entriesOf(p) {
				queue = append(queue, lookalikes...)
			}
		}
	}
	return nil
}

// checkLink follows one link, and records any refusal against the changes that caused it.
func (l *layout) checkLink(link *layoutEntry) {
	resolver := linkResolver{layout: l}
	end, err := resolver.follow(link)
	if len(resolver.causes) == 0 {
		return
	}
	// Settings that hold no credential today may get one later.
	if err == nil && end != l.top && (l.rules.withholds(end.path, end.isDir) || l.rules.mayGetCredential(end.path)) {
		err = errLinkLeftOut
	}
	for _, ch := range resolver.causes {
		// If the link is itself a change, the other changed links that it passes through are not blamed.
		if link.relinkedBy == nil || ch == link.relinkedBy {
			l.addProblem(ch, err)
		}
	}
}

// A linkResolver follows one link to its end.
type linkResolver struct {
	*layout
	hops int
	// active holds the links that are being followed, to detect a loop.
	active []*layoutEntry
	// causes lists the changes that affect where the link leads.
	causes []*change
}

var windowsDrive = regexp.MustCompile(`^[A-Za-z]:`)

// follow returns the entry that link leads to, which need not exist.
func (r *linkResolver) follow(link *layoutEntry) (at *layoutEntry, err error) {
	if link.relinkedBy != nil {
		r.causes = append(r.causes, link.relinkedBy)
	}
	r.hops++
	switch {
	case slices.Contains(r.active, link): // a loop leads nowhere
		return &layoutEntry{path: link.path, parent: link.parent}, nil
	case r.hops > maxHops:
		return nil, errLinkChain
	case path.IsAbs(link.target), windowsDrive.MatchString(link.target):
		return nil, errLinkOut
	}
	r.active = append(r.active, link)
	r.followed += len(link.target)
	defer func() { r.active = r.active[:len(r.active)-1] }()
	at = link.parent
	for name := range strings.SplitSeq(link.target, "/") {
		if at, err = r.step(at, name); err != nil {
			return nil, err
		}
	}
	return at, nil
}

// step resolves one name of a link's target. It continues through names that do not exist, since they may be
// created later.
func (r *linkResolver) step(from *layoutEntry, name string) (*layoutEntry, error) {
	switch {
	case name == "", name == ".":
		return from, nil
	case name == ".." && from.parent != nil:
		return from.parent, nil
	case mayLeaveDir(name):
		return nil, errLinkOut
	case mayBeGitDir(name):
		return nil, errLinkToGit
	}
	for _, p := range r.entriesOf(from)[foldName(name)] {
		if p.relinkedBy != nil && (p.gone || p.target == "") {
			r.causes = append(r.causes, p.relinkedBy)
		}
	}
	next, lookalike := r.lookup(from, name)
	if next == nil {
		next = lookalike
	}
	if next == nil {
		next = &layoutEntry{path: tree.Join(from.path, name), parent: from}
	}
	switch {
	case isTooLong(next.path):
		return nil, errLongPath
	case next.target != "":
		return r.follow(next)
	}
	return next, nil
}

// markBehindLinks finds the changed links that need approval, and makes every change behind them need approval too.
func (c *Changes) markBehindLinks(ctx context.Context, forest merkle.Forest) error {
	isStart := func(ch *change) bool { return ch.NeedsApproval && ch.current.isLink() }
	possible := slices.DeleteFunc(slices.Clone(c.list), func(ch *change) bool { return ch.Refused != nil })
	if !slices.ContainsFunc(possible, isStart) {
		return nil
	}
	l := c.capturedLayout(forest)
	if err := l.try(ctx, possible); err != nil {
		return err
	}
	var queue []*layoutEntry
	for _, ch := range possible {
		if isStart(ch) {
			queue = append(queue, l.find(ch.current.path))
		}
	}
	reached := map[string]bool{}
	for ; len(queue) > 0 && ctx.Err() == nil; queue = queue[1:] {
		p := queue[0]
		if p == nil || p.gone || reached[p.path] || p.path == gitName {
			continue
		}
		reached[p.path] = true
		if p.target != "" {
			resolver := linkResolver{layout: l}
			end, _ := resolver.follow(p) // after an error end is nil, and try has refused the link
			for _, ch := range resolver.causes {
				ch.NeedsApproval = true
			}
			queue = append(queue, end)
		}
		for _, lookalikes := range l.entriesOf(p) {
			queue = append(queue, lookalikes...)
		}
	}
	for _, ch := range possible {
		ch.NeedsApproval = ch.NeedsApproval || reached[ch.current.path]
	}
	return errors.Join(ctx.Err(), l.err)
}

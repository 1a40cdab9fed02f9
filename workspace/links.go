package workspace

import (
	"context"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/alias"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/tree"
)

const (
	maxHops = 40
	// maxFollowed bounds the bytes of the targets that following all of a tree's links may take.
	maxFollowed = 16 << 20
)

// checkLinks follows every link in the tree, since a change can bend one that was
// there before. It refuses the changes on the way of any that goes astray.
func (l *layout) checkLinks(ctx context.Context, changes []*change) error {
	if !slices.ContainsFunc(changes, func(ch *change) bool { return ch.old.isLink() || ch.current.isLink() }) {
		return nil
	}
	for queue := []*place{l.top}; len(queue) > 0; queue = queue[1:] {
		if err := ctx.Err(); err != nil {
			return err
		}
		switch p := queue[0]; {
		case p.gone, path.Base(p.path) == gitName:
		case p.target != "":
			if l.checkLink(p); l.followed > maxFollowed {
				return fmt.Errorf("%w: the links may lead through %d MiB of targets in all", ErrLimit, maxFollowed>>20)
			}
		default:
			for _, twins := range l.entriesOf(p) {
				queue = append(queue, twins...)
			}
		}
	}
	return nil
}

func (l *layout) checkLink(link *place) {
	trip := trip{layout: l}
	end, err := trip.follow(link)
	if len(trip.causes) == 0 {
		return
	}
	if err == nil && end != l.top && l.rules.withholds(end.path, end.isDir) {
		err = errLinkLeftOut
	}
	for _, ch := range trip.causes {
		// A link that is astray by itself does not taint those that it passes through.
		if link.relinkedBy == nil || ch == link.relinkedBy {
			l.judge(ch, err)
		}
	}
}

// A trip is the resolving of one link.
type trip struct {
	*layout
	hops   int
	active []*place
	causes []*change
}

var windowsDrive = regexp.MustCompile(`^[A-Za-z]:`)

func (t *trip) follow(link *place) (at *place, err error) {
	if link.relinkedBy != nil {
		t.causes = append(t.causes, link.relinkedBy)
	}
	switch t.hops++; {
	case slices.Contains(t.active, link): // a loop leads nowhere
		return &place{path: link.path, parent: link.parent}, nil
	case t.hops > maxHops:
		return nil, errLinkChain
	case path.IsAbs(link.target), windowsDrive.MatchString(link.target):
		return nil, errLinkOut
	}
	t.active, t.followed = append(t.active, link), t.followed+len(link.target)
	defer func() { t.active = t.active[:len(t.active)-1] }()
	at = link.parent
	for name := range strings.SplitSeq(link.target, "/") {
		if at, err = t.step(at, name); err != nil {
			return nil, err
		}
	}
	return at, nil
}

// step goes on through names that do not exist, since they may come to.
func (t *trip) step(from *place, name string) (*place, error) {
	switch {
	case name == "", name == ".":
		return from, nil
	case name == ".." && from.parent != nil:
		return from.parent, nil
	case alias.Strays(name):
		return nil, errLinkOut
	case alias.IsGit(name):
		return nil, errLinkToGit
	}
	for _, p := range t.entriesOf(from)[alias.Name(name)] {
		if p.relinkedBy != nil && (p.gone || p.target == "") {
			t.causes = append(t.causes, p.relinkedBy)
		}
	}
	next, twin := t.lookup(from, name)
	if next == nil {
		next = twin
	}
	if next == nil {
		next = &place{path: tree.Join(from.path, name), parent: from}
	}
	switch {
	case isTooLong(next.path):
		return nil, errLongPath
	case next.target != "":
		return t.follow(next)
	}
	return next, nil
}

// markBehindLinks has all that a new link leads to need approval, if the link does.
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
	var queue []*place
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
		if reached[p.path] = true; p.target != "" {
			trip := trip{layout: l}
			end, _ := trip.follow(p) // one that goes astray has no end, and is refused
			for _, ch := range trip.causes {
				ch.NeedsApproval = true
			}
			queue = append(queue, end)
		}
		for _, twins := range l.entriesOf(p) {
			queue = append(queue, twins...)
		}
	}
	for _, ch := range possible {
		ch.NeedsApproval = ch.NeedsApproval || reached[ch.current.path]
	}
	return errors.Join(ctx.Err(), l.err)
}

package tools

import (
	"context"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/workspace"
)

// maxObstaclesShown bounds the files that one reply names as unable to leave.
const maxObstaclesShown = 10

// reportChanges gives the workspace's changes to [Options.OnChanges] if they are not the same as last time, and tells
// the model of each file that has newly become unable to leave.
func (s *Set) reportChanges(ctx context.Context, sb sandbox.Sandbox, r *reply) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), fileTimeout)
	defer cancel()
	s.reporting.Lock()
	defer s.reporting.Unlock()
	changes, err := sb.Changes(ctx)
	if changes == nil {
		if sb.Err() == nil {
			r.note("Your changes cannot be taken out as they are: %s", shorten(withoutHostPaths(messageOf(err), ""), 0, maxNote))
		}
		return
	}
	defer changes.Discard(ctx) //nolint:errcheck // if this fails, later changes displace these
	files := changes.Files()
	if s.reported != nil && slices.EqualFunc(files, s.reported, isSameChange) {
		return
	}
	noteObstacles(r, s.reported, files)
	s.reported = files
	s.opts.OnChanges(ctx, changes)
}

func isSameChange(a, b workspace.File) bool {
	isRefusedAlike := fmt.Sprint(a.Refused) == fmt.Sprint(b.Refused)
	a.Refused, b.Refused = nil, nil
	return isRefusedAlike && a == b
}

// noteObstacles names the files that are refused or need approval, unless they were so before.
func noteObstacles(r *reply, before, files []workspace.File) {
	known := map[string]string{}
	for _, f := range before {
		known[f.Path] = whyNotShown(f)
	}
	found := 0
	for _, f := range files {
		if why := whyNotShown(f); why == "" || why == known[f.Path] {
			continue
		}
		found++
		name := quoteIfNeeded(shorten(f.Path, 0, maxNote))
		switch {
		case found > maxObstaclesShown:
		case f.Refused != nil:
			r.note("%s cannot reach the user (%s). No change can until you undo it, or the user skips it.",
				name, quoteIfNeeded(shorten(messageOf(f.Refused), 0, maxNote)))
		default:
			r.note("%s could run by itself on the user's machine. Tell the user, who must approve it.", name)
		}
	}
	if found > maxObstaclesShown {
		r.note("So it is with %d more files; show_patch lists them.", found-maxObstaclesShown)
	}
}

package workspace

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"regexp"

	"github.com/sandbox/sandbox/internal/git/gitpatch"
	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// WritePatch writes the changes in the form that git apply takes. If any file that
// is not skipped may not leave, it writes nothing and returns an [*Error]. Its checks
// are those of Apply, except that a change on the host is no obstacle.
func (c *Changes) WritePatch(ctx context.Context, w io.Writer, r Review) error {
	return c.done(actionPatch, c.writePatch(ctx, w, r))
}

func (c *Changes) writePatch(ctx context.Context, w io.Writer, r Review) error {
	changes, err := c.chosen(r)
	if err != nil {
		return err
	}
	var verdicts map[*change]error
	err = c.inForest(ctx, func(forest merkle.Forest) (err error) {
		verdicts, err = c.refusals(ctx, forest, changes)
		return err
	})
	if err != nil {
		return err
	}
	for _, ch := range changes {
		verdicts[ch] = cmp.Or(verdicts[ch], ch.barredFromPatch)
	}
	if err := c.decide(ctx, actionPatch, r, changes, verdicts); err != nil {
		return err
	}
	return c.inForest(ctx, func(forest merkle.Forest) error {
		out := bufio.NewWriterSize(w, 64<<10)
		for _, ch := range changes {
			patch := gitpatch.Change{Old: c.patchSide(ctx, forest, ch.old), New: c.patchSide(ctx, forest, ch.current), Similarity: ch.similarity}
			if err := cmp.Or(ctx.Err(), gitpatch.Write(out, patch)); err != nil {
				return err
			}
		}
		return out.Flush()
	})
}

// trimmable matches a link's target that git, told to fix whitespace in text, would turn into another.
var trimmable = regexp.MustCompile(`[[:cntrl:]]| $`)

// patchSide has paths start at the top of the repository, since git apply silently
// passes over any others when it is run below that.
func (c *Changes) patchSide(ctx context.Context, forest merkle.Forest, s side) gitpatch.Side {
	if !s.exists() {
		return gitpatch.Side{}
	}
	return gitpatch.Side{
		Path: c.workspace.record.Prefix + s.path, Mode: gitrepo.ModeOf(s.node.Mode), ID: s.blobID, Size: s.size(),
		Binary: s.binary || trimmable.MatchString(s.node.Target),
		Copy:   func(w io.Writer) error { return s.copy(ctx, forest, w) },
	}
}

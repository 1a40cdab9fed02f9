package workspace

import (
	"bufio"
	"context"
	"io"
	"regexp"

	"github.com/sandbox/sandbox/internal/git/gitpatch"
	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// WritePatch writes the changes in the form that git apply takes. If any file that is not skipped is refused or
// lacks approval, it writes nothing and returns an [*Error]. Its checks are those of Apply, except that a
// change on the host is no obstacle.
func (c *Changes) WritePatch(ctx context.Context, w io.Writer, r Review) error {
	return c.done(actionPatch, c.writePatch(ctx, w, r))
}

func (c *Changes) writePatch(ctx context.Context, w io.Writer, r Review) error {
	changes, err := c.unskipped(r)
	if err != nil {
		return err
	}
	var problems map[*change]error
	err = c.withForest(ctx, func(forest merkle.Forest) (err error) {
		problems, err = c.patchProblems(ctx, forest, changes)
		return err
	})
	if err != nil {
		return err
	}
	if err := c.decide(ctx, actionPatch, r, changes, problems); err != nil {
		return err
	}
	return c.withForest(ctx, func(forest merkle.Forest) error {
		out := bufio.NewWriterSize(w, 64<<10)
		for _, ch := range changes {
			if err := ctx.Err(); err != nil {
				return err
			}
			if err := gitpatch.Write(out, c.patchOf(ctx, forest, ch)); err != nil {
				return err
			}
		}
		return out.Flush()
	})
}

// patchProblems returns the refusal of each change that may not be in a patch together with the others.
func (c *Changes) patchProblems(
	ctx context.Context, forest merkle.Forest, changes []*change,
) (map[*change]error, error) {
	problems, err := c.refusals(ctx, forest, changes)
	if err != nil {
		return nil, err
	}
	for _, ch := range changes {
		if problems[ch] == nil && ch.patchRefusal != nil {
			problems[ch] = ch.patchRefusal
		}
	}
	return problems, nil
}

func (c *Changes) patchOf(ctx context.Context, forest merkle.Forest, ch *change) gitpatch.Change {
	return gitpatch.Change{
		Old: c.patchSide(ctx, forest, ch.old), New: c.patchSide(ctx, forest, ch.current), Similarity: ch.similarity,
	}
}

// trimmable matches a link's target that git would alter if told to fix whitespace. Such a link gets a binary patch.
var trimmable = regexp.MustCompile(`[[:cntrl:]]| $`)

// patchSide converts s for package gitpatch. Paths start at the top of the repository, since git apply silently
// skips other paths when it is run in a subdirectory.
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

package workspace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"

	"github.com/sandbox/sandbox/internal/store/merkle"
)

// A Review is what a person or a policy has made of [Changes.Files].
type Review struct {
	// Approve has the exact Path of each file that needs approval and may leave.
	Approve []string
	// Skip has the files, or whole directories, to leave behind. A rename is skipped
	// by either of its paths.
	Skip []string
}

const (
	actionPatch = "patch"
	actionApply = "apply"
)

// pathSet returns the cleaned paths, with slashes, as a set.
func pathSet(paths []string) map[string]bool {
	set := map[string]bool{}
	for _, name := range paths {
		if name != "" {
			set[path.Clean(filepath.ToSlash(name))] = true
		}
	}
	return set
}

// unskipped returns the changes that a review does not skip.
func (c *Changes) unskipped(r Review) ([]*change, error) {
	skipped := pathSet(r.Skip)
	for name := range skipped {
		if path.IsAbs(name) || name == ".." || len(name) > 2 && name[:3] == "../" {
			return nil, fmt.Errorf("%q cannot be skipped: a path must be relative to the checkout", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(c.list), func(ch *change) bool { return ch.isWithin(skipped) }), nil
}

// isWithin reports whether set has one of the paths of ch, or a directory above it.
func (ch *change) isWithin(set map[string]bool) bool {
	return slices.ContainsFunc([]string{ch.Path, ch.old.path, ch.current.path}, func(name string) bool {
		return name != "" && within(set, name)
	})
}

// refusals returns the changes that are refused when all are made together. It tries them on the workspace as
// it was captured and on the checkout as it is, since a patch may be applied to either.
func (c *Changes) refusals(ctx context.Context, forest merkle.Forest, changes []*change) (map[*change]error, error) {
	possible := slices.DeleteFunc(slices.Clone(changes), func(ch *change) bool { return ch.fixedRefusal != nil })
	captured, host := c.capturedLayout(forest), c.hostLayout()
	for _, l := range []*layout{captured, host} {
		if err := l.try(ctx, possible); err != nil {
			return nil, err
		}
	}
	found := map[*change]error{}
	for _, ch := range changes {
		problem := cmp.Or(ch.fixedRefusal, captured.problems[ch])
		if errors.Is(problem, ErrConflict) {
			problem = errBlocked
		}
		if problem == nil && errors.Is(host.problems[ch], ErrRefused) {
			problem = host.problems[ch]
		}
		if problem != nil {
			found[ch] = problem
		}
	}
	return found, nil
}

// markRefused fills in File.Refused. Leaving out one refused file can make another unsafe, so it repeats a few
// times. Each WritePatch and Apply checks again in full.
func (c *Changes) markRefused(ctx context.Context, forest merkle.Forest) error {
	for range 4 {
		remaining := slices.DeleteFunc(slices.Clone(c.list), func(ch *change) bool { return ch.Refused != nil })
		found, err := c.refusals(ctx, forest, remaining)
		if len(found) == 0 {
			return err
		}
		for ch, problem := range found {
			ch.Refused = problem
		}
	}
	return nil
}

// decide checks each file's approval and calls [Gate.Decide]. It returns an [*Error] with the files that are
// stopped. The caller must hold no lock, since the gate may wait for a person.
func (c *Changes) decide(
	ctx context.Context, action string, r Review, changes []*change, problems map[*change]error,
) error {
	approved := pathSet(r.Approve)
	var stopped Error
	for _, ch := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		problem := problems[ch]
		file := ch.File
		file.Refused = nil
		if errors.Is(problem, ErrRefused) {
			file.Refused = problem
		} else if ch.NeedsApproval && !approved[ch.Path] {
			problem = joinInline(problem, cmp.Or(ch.approvalReason, ErrNeedsApproval))
		}
		if c.gate.Decide != nil {
			if err := c.gate.Decide(ctx, action, file, problem); err != nil && problem == nil {
				problem = fmt.Errorf("%w: %w", ErrRefused, err)
			} else if err != nil {
				problem = joinInline(problem, err)
			}
		}
		stopped.add(ch.Path, problem)
	}
	return stopped.orNil()
}

// joinInline joins two errors on one line, unless second already wraps first.
func joinInline(first, second error) error {
	if first == nil || errors.Is(second, first) {
		return second
	}
	return fmt.Errorf("%w; %w", first, second)
}

// done passes the outcome of an action to [Gate.Done], and returns err.
func (c *Changes) done(action string, err error) error {
	if c.gate.Done != nil {
		c.gate.Done(action, err)
	}
	return err
}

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

func pathSet(paths []string) map[string]bool {
	set := map[string]bool{}
	for _, name := range paths {
		if name != "" {
			set[path.Clean(filepath.ToSlash(name))] = true
		}
	}
	return set
}

// chosen returns the changes that a review does not skip.
func (c *Changes) chosen(r Review) ([]*change, error) {
	skipped := pathSet(r.Skip)
	for name := range skipped {
		if path.IsAbs(name) || name == ".." || len(name) > 2 && name[:3] == "../" {
			return nil, fmt.Errorf("%q cannot be skipped: a path must be relative to the checkout", name)
		}
	}
	return slices.DeleteFunc(slices.Clone(c.list), func(ch *change) bool {
		return slices.ContainsFunc([]string{ch.Path, ch.old.path, ch.current.path}, func(name string) bool { return name != "" && within(skipped, name) })
	}), nil
}

// refusals tries changes together, on the workspace as it was captured and on the
// checkout as it is, since a patch may be applied to either.
func (c *Changes) refusals(ctx context.Context, forest merkle.Forest, changes []*change) (map[*change]error, error) {
	possible := slices.DeleteFunc(slices.Clone(changes), func(ch *change) bool { return ch.barred != nil })
	captured, host := c.capturedLayout(forest), c.hostLayout()
	for _, l := range []*layout{captured, host} {
		if err := l.try(ctx, possible); err != nil {
			return nil, err
		}
	}
	found := map[*change]error{}
	for _, ch := range changes {
		verdict := cmp.Or(ch.barred, captured.verdicts[ch])
		if errors.Is(verdict, ErrConflict) {
			verdict = errBlocked
		}
		if verdict == nil && errors.Is(host.verdicts[ch], ErrRefused) {
			verdict = host.verdicts[ch]
		}
		if verdict != nil {
			found[ch] = verdict
		}
	}
	return found, nil
}

// foresee fills in File.Refused. Leaving one file behind can put another in the
// wrong, so it looks again, a few times; each WritePatch and Apply checks anew.
func (c *Changes) foresee(ctx context.Context, forest merkle.Forest) error {
	for range 4 {
		found, err := c.refusals(ctx, forest, slices.DeleteFunc(slices.Clone(c.list), func(ch *change) bool { return ch.Refused != nil }))
		if len(found) == 0 {
			return err
		}
		for ch, verdict := range found {
			ch.Refused = verdict
		}
	}
	return nil
}

// decide puts each file before the gate. It holds no lock, since the gate may wait for a person.
func (c *Changes) decide(ctx context.Context, action string, r Review, changes []*change, verdicts map[*change]error) error {
	approved := pathSet(r.Approve)
	var stopped Error
	for _, ch := range changes {
		if err := ctx.Err(); err != nil {
			return err
		}
		file, verdict := ch.File, verdicts[ch]
		if file.Refused = nil; errors.Is(verdict, ErrRefused) {
			file.Refused = verdict
		} else if ch.NeedsApproval && !approved[ch.Path] {
			verdict = both(verdict, cmp.Or(ch.unapproved, ErrNeedsApproval))
		}
		if c.gate.Decide != nil {
			if err := c.gate.Decide(ctx, action, file, verdict); err != nil && verdict == nil {
				verdict = fmt.Errorf("%w: %w", ErrRefused, err)
			} else if err != nil {
				verdict = both(verdict, err)
			}
		}
		stopped.add(ch.Path, verdict)
	}
	return stopped.orNil()
}

// both joins two errors on one line, unless the second already tells of the first.
func both(first, second error) error {
	if first == nil || errors.Is(second, first) {
		return second
	}
	return fmt.Errorf("%w; %w", first, second)
}

func (c *Changes) done(action string, err error) error {
	if c.gate.Done != nil {
		c.gate.Done(action, err)
	}
	return err
}

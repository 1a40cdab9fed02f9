package workspace

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/sandbox/sandbox/internal/git/gitpatch"
	"github.com/sandbox/sandbox/internal/git/gitrepo"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
)

// WriteCommits writes the changes as a series for git am: the guest's commits, with their messages and authors, and
// then a commit of whatever it had not committed. Together they make the same changes as the patch of
// [Changes.WritePatch].
//
// Every version of a file in any commit passes the checks of a patch and [Gate.Decide], and so does each message, as
// the file ".git/commits/ID". If any does not, WriteCommits writes nothing and returns an [*Error].
func (c *Changes) WriteCommits(ctx context.Context, w io.Writer, r Review) error {
	return c.done(actionPatch, c.writeCommits(ctx, w, r))
}

// writeCommits goes through the series twice, so that no transaction is open while the gate decides.
func (c *Changes) writeCommits(ctx context.Context, w io.Writer, r Review) error {
	check := &series{Changes: c, review: r}
	if err := check.run(ctx); err != nil {
		return err
	}
	if err := c.decide(ctx, actionPatch, r, check.leaving, check.problems); err != nil {
		return err
	}
	write := &series{Changes: c, review: r, out: bufio.NewWriterSize(w, 64<<10), decided: check.seen}
	return write.run(ctx)
}

// A series replays a guest's commits on the workspace. After each commit it compares the whole tree with the workspace,
// as for a patch, since git am can stop after any commit, and files that are harmless one by one need not be so
// together.
type series struct {
	*Changes
	review  Review
	history *guestHistory
	// out is nil while the series is only checked. Otherwise decided is what the check had seen.
	out     *bufio.Writer
	decided map[version]bool

	// leaving lists each version of each file once, and each message. seen has the same, as a set.
	leaving  []*change
	seen     map[version]bool
	problems map[*change]error

	// start is the tree that the first commit changes.
	start merkle.Node
	// last has, for each path that the commits so far have changed, the file at the start and the file now.
	last map[string][2]side
	// compared counts the bytes and the names that have been compared, against maxChangedSize.
	compared int64
}

// A version is all that a decision on a file depends on.
type version struct {
	File
	problem string
}

func (s *series) run(ctx context.Context) error {
	s.seen, s.problems = map[version]bool{}, map[*change]error{}
	changes, err := s.unskipped(s.review)
	if err != nil {
		return err
	}
	return s.withSnapshots(ctx, func(t *catalog.Tx, _, after catalog.Snapshot) error {
		problems, err := s.patchProblems(ctx, t.Forest, changes)
		if err != nil || len(problems) > 0 { // files that cannot leave are named first, as they are for a patch
			return cmp.Or(err, s.note(changes, problems))
		}
		top, err := t.Top(after.Root)
		if err != nil {
			return err
		}
		if s.history, err = s.readHistory(ctx, t, top, changes); err != nil {
			return fmt.Errorf("read the guest's commits: %w", err)
		}
		defer s.history.objects.Close()
		if s.gate.LacksSecrets && len(s.history.commits) > 0 {
			return refuse("the guest was given a secret that its commits can no longer be searched for; " +
				"take a patch, or resume the sandbox and give a command that secret again")
		}
		return s.replay(ctx)
	})
}

func (s *series) replay(ctx context.Context) (err error) {
	h := s.history
	git := editor{forest: h.forest, prunes: true}
	if s.start, err = git.edited(s.base, h.convertedBase); err != nil {
		return err
	}
	skipped := s.skippedPaths()
	tree := s.start
	for _, commit := range h.commits {
		edits := map[string]merkle.Node{}
		for _, name := range slices.Sorted(maps.Keys(commit.files)) {
			if within(skipped, name) || strings.HasPrefix(name+"/", gitName+"/") {
				continue
			}
			if edits[name], err = h.nodeOf(ctx, name, commit.files[name]); errors.Is(err, ErrRefused) {
				return s.refuseFile(name, err)
			} else if err != nil {
				return fmt.Errorf("read the guest's commits: %w", err)
			}
		}
		if tree, err = git.edited(tree, edits); err != nil {
			return err
		}
		if err := s.add(ctx, commit.Commit, tree); err != nil {
			return err
		}
	}
	if tree, err = git.edited(s.start, h.working); err != nil {
		return err
	}
	return s.add(ctx, s.workspace.record.Format.Uncommitted(s.taken), tree)
}

// skippedPaths returns the paths that no commit may change. Those include both paths of a rename that is skipped by
// one.
func (s *series) skippedPaths() map[string]bool {
	named := pathSet(s.review.Skip)
	skipped := maps.Clone(named)
	for _, ch := range s.list {
		if ch.isWithin(named) {
			addPaths(skipped, ch)
		}
	}
	return skipped
}

// refuseFile notes a file that cannot even be compared.
func (s *series) refuseFile(name string, refusal error) error {
	ch := &change{File: File{Path: catalog.NewScanner(s.gate.Secrets).Mask(name), Op: Modified}}
	return s.note([]*change{ch}, map[*change]error{ch: refusal})
}

// add checks the tree that a commit leaves, and writes the commit unless none of its changes leaves.
func (s *series) add(ctx context.Context, commit gitrepo.Commit, tree merkle.Node) error {
	forest := s.history.forest
	whole := s.workspace.newChanges(Gate{Secrets: s.gate.Secrets})
	whole.base = s.start
	maps.Copy(whole.unwanted, s.unwanted)
	if err := whole.compareTrees(ctx, forest, tree); err != nil {
		return err
	}
	for _, ch := range whole.list {
		s.compared += ch.old.size() + ch.current.size() + costOfFile
		// A file can need approval because of another that is skipped or ignored, and so is not in tree.
		ch.NeedsApproval = ch.NeedsApproval || s.history.needsApproval[ch.current.path]
	}
	if s.compared > maxChangedSize {
		return fmt.Errorf("%w: the commits change too much to check each; take a patch instead", ErrLimit)
	}
	changes, err := whole.unskipped(s.review)
	if err != nil {
		return err
	}
	problems, err := whole.patchProblems(ctx, forest, changes)
	if err != nil {
		return err
	}
	step := s.advance(changes)
	if len(step.list) > 0 {
		message := s.messageOf(commit)
		changes = append(changes, message)
		problems[message] = message.fixedRefusal
	}
	if err := s.note(changes, problems); err != nil || s.out == nil || len(step.list) == 0 {
		return err
	}
	return step.writeMail(ctx, forest, s.out, commit)
}

// costOfFile is what comparing a file counts for, besides its bytes.
const costOfFile = 4 << 10

// note lists those of changes that have not been seen. It keeps the writing of a series to what was decided on.
func (s *series) note(changes []*change, problems map[*change]error) error {
	for _, ch := range changes {
		v := version{ch.File, fmt.Sprint(problems[ch])}
		v.Refused = nil
		if s.out != nil && !s.decided[v] {
			return &Error{[]*FileError{{ch.Path, ErrConflict}}}
		}
		if !s.seen[v] {
			s.seen[v] = true
			s.leaving = append(s.leaving, ch)
			s.problems[ch] = problems[ch]
		}
	}
	return nil
}

// messageOf describes the text of a commit as a file, for the gate.
func (s *series) messageOf(commit gitrepo.Commit) *change {
	text := textOf(gitpatch.AsMailed(commit))
	ch := &change{File: File{Path: fmt.Sprintf("%s/commits/%x", gitName, commit.ID), Op: Added, Mode: 0o644}}
	ch.Size = int64(len(text))
	ch.fixedRefusal = cmp.Or(s.refuseSecrets(textOf(commit)), s.refuseSecrets(text))
	if ch.fixedRefusal == nil {
		ch.SHA256 = fmt.Sprintf("%x", sha256.Sum256(text))
	}
	return ch
}

func textOf(commit gitrepo.Commit) []byte {
	return fmt.Appendf(nil, "%s <%s>\n\n%s", commit.Author, commit.Email, commit.Message)
}

// advance takes all the changes since the start, and returns how they differ from those that it took last.
func (s *series) advance(changes []*change) *Changes {
	now := map[string][2]side{}
	for _, ch := range changes {
		if ch.Op == Renamed {
			now[ch.old.path] = [2]side{ch.old, {}}
			now[ch.current.path] = [2]side{{}, ch.current}
		} else {
			now[max(ch.old.path, ch.current.path)] = [2]side{ch.old, ch.current}
		}
	}
	step := &Changes{workspace: s.workspace}
	for name, sides := range s.last {
		if _, isStillChanged := now[name]; !isStillChanged {
			step.list = append(step.list, &change{old: sides[1], current: sides[0]})
		}
	}
	for name, sides := range now {
		if last, wasChanged := s.last[name]; wasChanged {
			sides[0] = last[1]
		}
		if sides[0].mode() != sides[1].mode() || sides[0].sum != sides[1].sum {
			step.list = append(step.list, &change{old: sides[0], current: sides[1]})
		}
	}
	s.last = now
	return step
}

// writeMail writes c as one commit.
func (c *Changes) writeMail(ctx context.Context, forest merkle.Forest, out *bufio.Writer, commit gitrepo.Commit) error {
	slices.SortFunc(c.list, func(a, b *change) int {
		return strings.Compare(cmp.Or(a.current.path, a.old.path), cmp.Or(b.current.path, b.old.path))
	})
	if err := c.findRenames(ctx, forest); err != nil {
		return err
	}
	var patches []gitpatch.Change
	hasCR := false
	for _, ch := range c.list {
		patches = append(patches, c.patchOf(ctx, forest, ch))
		hasCR = hasCR || ch.old.hasCR && !ch.old.binary || ch.current.hasCR && !ch.current.binary
	}
	if err := gitpatch.WriteMail(out, commit, patches, hasCR); err != nil {
		return err
	}
	return out.Flush()
}

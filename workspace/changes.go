package workspace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/snapshot"
)

// A Gate adds the caller's checks to each file that leaves a sandbox. The zero value adds nothing to this
// package's own checks.
type Gate struct {
	// Secrets holds known values, by name. A file is refused if its path or contents
	// hold one: as it is, in base64 or in UTF-16.
	Secrets map[string][]string
	// LacksSecrets says that the guest was given secrets which Secrets does not have. Its commits are then refused,
	// since no scan of its files has seen into those.
	LacksSecrets bool
	// Withheld has the relative paths of files that the guest wrote, and that were left out of its snapshot
	// because they hold a secret. Each such file that would be a change is refused, with [ErrWithheld].
	Withheld []string
	// Decide is called once for each file that is not skipped, with the action "patch" or "apply", and may wait.
	// refusal is the result of this package's own checks, which Decide cannot overrule: nil, or an error that
	// matches [ErrRefused], [ErrNeedsApproval] or [ErrConflict]. An error from Decide refuses the file. All files
	// are decided before any is written.
	Decide func(ctx context.Context, action string, f File, refusal error) error
	// Done is told the outcome of a whole WritePatch or Apply.
	Done func(action string, err error)
	// Applied, if set, is given the workspace that has the changes of an Apply, from which later changes should count.
	Applied func(ctx context.Context, next *Workspace)
}

// An Op is what became of a file.
type Op string

// The kinds of change. A renamed file may be modified too.
const (
	Added    Op = "added"
	Modified Op = "modified"
	Removed  Op = "removed"
	Renamed  Op = "renamed"
)

// A File is one change. Its paths are the guest's choice, so quote them for display.
type File struct {
	// Path is relative to the checkout, with slashes. A secret in it is masked. A
	// directory that is refused for its name is one File.
	Path string
	// OldPath is set if the file was renamed.
	OldPath string
	Op      Op
	// A mode is 0o644, 0o755 or that of a link, and zero on a side that has no file.
	OldMode, Mode fs.FileMode
	// Size and SHA256, in hexadecimal, are those of the new contents or of a link's
	// target. There is no hash for what is removed, holds a secret or cannot be read.
	Size   int64
	SHA256 string
	// NeedsApproval says that the file can run by itself on the host, or uncovers one that git ignores.
	NeedsApproval bool
	// Refused, unless it is nil, matches [ErrRefused] and says why the file cannot leave.
	Refused error
}

// Changes are how a guest's tree differs from a [Workspace]. They are safe for
// concurrent use, and last as long as both snapshots do.
type Changes struct {
	workspace *Workspace
	after     string
	taken     time.Time // when after was
	gate      Gate
	rules     rules
	base      merkle.Node
	list      []*change
	// The guest has removed goneDirs, and has put newDirs in the places of files.
	goneDirs, newDirs map[string]bool
	// unwanted has the new paths that are no changes although the workspace's rules do not ignore them: the files of
	// record.SetUp, and directories that ignore themselves.
	unwanted map[string]bool
}

// A change is a [File] with what is needed to check and apply it.
type change struct {
	File
	old, current side
	// similarity is the percentage of a renamed file that stayed the same.
	similarity int
	// fixedRefusal refuses the file whichever other files are skipped. patchRefusal refuses it only for a patch.
	fixedRefusal, patchRefusal error
	// approvalReason says why the file needs approval, unless the reason is that the file can run by itself.
	approvalReason error
}

// A side is a file before or after a change. The path is empty if there is no file on that side.
type side struct {
	path string
	node merkle.Node
	digest
}

func (s side) exists() bool { return s.path != "" }
func (s side) isLink() bool { return s.node.Target != "" }

// Changes compares the workspace with after, a directory snapshot of what a guest
// made of it. Only the files count, though [Changes.WriteCommits] divides them by commit. New files
// that the rules at the time of the capture ignore are not changes, nor is a new directory that ignores itself.
func (w *Workspace) Changes(ctx context.Context, after snapshot.ID, gate Gate) (*Changes, error) {
	c := w.newChanges(gate)
	c.after = string(after)
	err := c.withSnapshots(ctx, func(t *catalog.Tx, base, after catalog.Snapshot) error {
		return c.compare(ctx, t, base, after)
	})
	if err != nil {
		return nil, fmt.Errorf("compare snapshot %.12s with %s: %w", after, w.record.Dir, err)
	}
	return c, nil
}

func (w *Workspace) newChanges(gate Gate) *Changes {
	return &Changes{
		workspace: w, gate: gate, rules: newRules(w.record), goneDirs: map[string]bool{}, newDirs: map[string]bool{},
		unwanted: pathSet(w.record.SetUp),
	}
}

// compare fills c.list with the differences between the two snapshots, and marks the files that are refused or
// need approval.
func (c *Changes) compare(ctx context.Context, t *catalog.Tx, base, after catalog.Snapshot) (err error) {
	c.after, c.taken = after.ID, after.Created
	if after.Kind != snapshot.Directory {
		return fmt.Errorf("%w: snapshot %.12s is of a %s, not a directory", errors.ErrUnsupported, after.ID, after.Kind)
	}
	if c.base, err = t.Top(base.Root); err != nil {
		return err
	}
	top, err := t.Top(after.Root)
	if err != nil {
		return err
	}
	return c.compareTrees(ctx, t.Forest, top)
}

// compareTrees is the part of compare that needs only c.base and the guest's tree.
func (c *Changes) compareTrees(ctx context.Context, forest merkle.Forest, top merkle.Node) error {
	d := differ{Changes: c, forest: forest}
	if err := d.directory(ctx, ".", c.base, top, ignores{}, false); err != nil {
		return err
	}
	if err := c.describe(ctx, forest); err != nil {
		return err
	}
	slices.SortStableFunc(c.list, func(a, b *change) int { return strings.Compare(a.Path, b.Path) })
	if err := c.markRefused(ctx, forest); err != nil {
		return err
	}
	if err := c.markBehindLinks(ctx, forest); err != nil {
		return err
	}
	if err := c.markUncovering(ctx, forest); err != nil {
		return err
	}
	return c.addWithheld(forest)
}

// withSnapshots runs work in a transaction that keeps both snapshots from being removed.
func (c *Changes) withSnapshots(
	ctx context.Context, work func(t *catalog.Tx, base, after catalog.Snapshot) error,
) error {
	return c.workspace.catalog.Do(ctx, func(t *catalog.Tx) error {
		base, baseErr := t.Use(string(c.workspace.id))
		after, err := t.Use(c.after)
		if err := errors.Join(baseErr, err); err != nil {
			return err
		}
		return work(t, base, after)
	})
}

// withForest is withSnapshots for work that needs only the stored objects.
func (c *Changes) withForest(ctx context.Context, work func(merkle.Forest) error) error {
	return c.withSnapshots(ctx, func(t *catalog.Tx, _, _ catalog.Snapshot) error { return work(t.Forest) })
}

// Snapshot returns the guest's whole tree, which outlasts its sandbox. Of the snapshots that package sandbox
// takes for changes only the latest few stay, unless they are pinned or mounted.
func (c *Changes) Snapshot() snapshot.ID { return snapshot.ID(c.after) }

// Discard removes the snapshot that [Changes.Snapshot] returns, which otherwise stays for up to the store's
// retention. No patch can be written or applied afterwards. The sandbox's own files are unaffected.
func (c *Changes) Discard(ctx context.Context) error {
	return c.workspace.store.Remove(ctx, c.Snapshot())
}

// Files lists the changes, by path.
func (c *Changes) Files() []File {
	files := make([]File, len(c.list))
	for i, ch := range c.list {
		files[i] = ch.File
	}
	return files
}

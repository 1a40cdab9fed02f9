package persist

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

// CopyRemains writes the files that a sandbox made or changed, from its remains, into dir, which must be new or empty.
func (n *Namespace) CopyRemains(ctx context.Context, id, dir string) error {
	if entries, _ := os.ReadDir(dir); len(entries) > 0 { // any other fault shows when dir is written
		return errs.Invalidf("directory", "%s is not empty", dir)
	}
	lease, _, err := n.lockRemains(ctx, id)
	if err != nil {
		return err
	}
	defer lease.Abandon()
	j, _ := readJournal(lease)
	c := &remainsCopy{dir: dir, room: n.store.opts.MaxCopyOut + diskUsage(ctx, lease.Dirs.Work)}
	if c.fingerprints, err = n.openFingerprints(j); err != nil {
		return fmt.Errorf("read remains %s: %w", id, err)
	}

	// Remains that do not name their provider are offered to each.
	wanted := j.providerOr(lease)
	var refusals []error
	for _, e := range n.store.opts.Engines {
		if wanted != "" && wanted != e.Name() {
			continue
		}
		hasBegun, err := c.copyWith(ctx, e, lease, j)
		if hasBegun {
			return err
		}
		refusals = append(refusals, fmt.Errorf("%s: %w", e.Name(), err))
	}
	if len(refusals) == 0 {
		return fmt.Errorf("remains %s need the provider %.64q: %w", id, wanted, errors.ErrUnsupported)
	}
	return fmt.Errorf("read remains %s: %w", id, errors.Join(refusals...))
}

// A remainsCopy writes a dead sandbox's layers into one directory on the host.
type remainsCopy struct {
	dir          string
	fingerprints catalog.Fingerprints
	changes      changesFunc
	// room is the bytes that may still be written, since an engine's reader may be hostile.
	room    int64
	leftOut leftOut
}

// copyWith reports that it has not begun if the engine cannot read the remains.
func (c *remainsCopy) copyWith(
	ctx context.Context, e *engine.Engine, lease *state.Lease, j journal,
) (hasBegun bool, err error) {
	if _, obstacle := e.Capabilities(ctx); obstacle != nil {
		return false, obstacle
	}
	if err := e.Reclaim(ctx, lease.Dirs); err != nil {
		return false, err
	}
	defer func() { err = errors.Join(err, e.Reclaim(context.WithoutCancel(ctx), lease.Dirs)) }()
	left, err := openLeftovers(ctx, e, lease, j)
	if err != nil {
		return false, err
	}
	defer left.Close()
	c.changes = left.Changes
	tops := c.topsOfLayers(ctx, j)
	if len(tops) == 0 {
		return false, errors.New("the files are not this engine's")
	}
	if err := os.MkdirAll(c.dir, 0o700); err != nil {
		return true, err
	}
	var failures []error
	for n, top := range slices.Backward(tops) { // a mount covers what the layers before it have at its path
		if err := c.copyLayer(ctx, n, top); err != nil {
			failures = append(failures, fmt.Errorf("copy %s: %w", top, err))
		}
	}
	failures = append(failures, c.shortfall())
	return true, errors.Join(failures...)
}

// topsOfLayers returns the guest's path of each layer. Without
// a journal, it finds the layers by trial, and names the mounts by number.
func (c *remainsCopy) topsOfLayers(ctx context.Context, j journal) (tops []string) {
	if len(j.Layers) > 0 {
		tops = []string{"/"}
		for _, m := range j.Settings.Mounts {
			tops = append(tops, m.Path)
		}
		return tops
	}
	for n := range 1 + catalog.MaxMounts {
		census := new(merkle.Census)
		_ = c.changes(ctx, map[int]provider.TreeWriter{n: census}) // the copy reports a layer that breaks off
		if census.Size == 0 {
			break
		}
		tops = append(tops, fmt.Sprint("/mount-", n))
	}
	if len(tops) > 0 {
		tops[0] = "/"
	}
	return tops
}

func (c *remainsCopy) newScanner() *catalog.Scanner {
	return catalog.NewScanner(nil).With(c.fingerprints)
}

// findSecrets returns the paths in a layer that hold a secret.
func (c *remainsCopy) findSecrets(ctx context.Context, n int, top string) (omissions, error) {
	omit := omissions{}
	for len(c.fingerprints.Prints) > 0 { // a scanner finds only so many at a time
		scanner := c.newScanner()
		w := omit.filter(top, scanner.Over(top, nil))
		if err := c.changes(ctx, map[int]provider.TreeWriter{n: w}); err != nil {
			return nil, err
		}
		before := len(omit)
		for _, finding := range scanner.Findings {
			if omit[finding.Path] == nil {
				omit[finding.Path] = errs.ErrSecret
				c.leftOut.add(finding.Path, errs.ErrSecret)
			}
		}
		if len(omit) == before {
			break
		}
	}
	return omit, nil
}

func (c *remainsCopy) copyLayer(ctx context.Context, n int, top string) error {
	omit, err := c.findSecrets(ctx, n, top)
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(c.dir)
	if err != nil {
		return err
	}
	defer root.Close()
	plain := &plainFiles{remainsCopy: c, root: root, top: top, absent: omissions{}}
	if err := c.changes(ctx, map[int]provider.TreeWriter{n: omit.filter(top, plain)}); err != nil {
		return errors.Join(err, plain.discardFile())
	}
	return plain.finishFile()
}

// shortfall names the paths that the copy lacks, or returns nil.
func (c *remainsCopy) shortfall() error {
	var lacks []error
	for _, o := range c.leftOut.named {
		lacks = append(lacks, fmt.Errorf("%s: %w", quotePath(c.newScanner().Mask(o.path)), o.cause))
	}
	if c.leftOut.more > 0 {
		lacks = append(lacks, fmt.Errorf("and %d more paths", c.leftOut.more))
	}
	if len(lacks) == 0 {
		return nil
	}
	return fmt.Errorf("%w whole, and the copy lacks %w", errs.ErrNotSaved, errors.Join(lacks...))
}

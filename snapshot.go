package sandbox

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"path"
	"time"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/snapshot"
)

// SnapshotOptions say what to take. The zero value takes the filesystem: all
// changes over the image, and the mounted directories other than volumes.
type SnapshotOptions struct {
	// Dir, if set, takes only that directory, with the mounts in it but not the binds.
	Dir string
	// Exclude lists paths, relative to Dir, to leave out.
	Exclude []string

	// Memory takes the running processes too, and the volumes, which they may have open.
	Memory bool
	// EvenIfMarked takes the memory although it may hold one of [Cmd.Secrets].
	EvenIfMarked bool

	Labels map[string]string

	// isLeaf keeps it from being the next one's parent, so that it can be removed without cutting the line.
	isLeaf bool
}

const maxExcluded = 1024

func snapshotID(id string) snapshot.ID { return snapshot.ID(id) }

func (o SnapshotOptions) check() error {
	switch {
	case o.Dir != "" && o.Memory:
		return errors.New("a snapshot is of a directory or of the memory, not both")
	case o.Dir == "" && len(o.Exclude) > 0:
		return errors.New("only a directory snapshot can exclude paths")
	case len(o.Exclude) > maxExcluded:
		return fmt.Errorf("%w: %d paths are excluded, and the most is %d", ErrLimit, len(o.Exclude), maxExcluded)
	}
	for _, name := range o.Exclude {
		if clean := path.Clean(name); path.IsAbs(clean) || clean == "." || tree.Within("..", clean) {
			return fmt.Errorf("excluded path %q must be relative, and lie inside the directory", name)
		}
	}
	return errors.Join(checkText(o.Dir), checkText(o.Exclude...), catalog.CheckLabels(o.Labels))
}

func (o SnapshotOptions) kind() Persistence {
	switch {
	case o.Dir != "":
		return Directory
	case o.Memory:
		return Memory
	}
	return Filesystem
}

func (b *box) Snapshot(ctx context.Context, opts SnapshotOptions) (id snapshot.ID, err error) {
	ctx, done := b.begin(ctx, "snapshot")
	defer done(&err)
	if err := opts.check(); err != nil {
		return "", invalid("options", err)
	}
	if err := b.requireSecretsKnown(ctx); err != nil {
		return "", fmt.Errorf("snapshot: %w", err)
	}
	if id, err = b.passSnapshot(ctx, "take", opts, b.takeSnapshot); err == nil {
		err = b.manager().shareSnapshot(ctx, id)
	}
	if err != nil {
		return "", fmt.Errorf("snapshot: %w", err)
	}
	return id, nil
}

// passSnapshot has a snapshot decided on, and then taken while the guest stands still.
func (b *box) passSnapshot(ctx context.Context, op string, opts SnapshotOptions, take func(context.Context, SnapshotOptions) (snapshot.ID, error)) (id snapshot.ID, _ error) {
	if err := b.Err(); err != nil {
		return "", err
	}
	action := audit.Action{Kind: audit.Snapshot, Op: op, Mode: opts.kind().String()}
	if opts.Dir != "" {
		action.Path = b.abs(opts.Dir)
	}
	receipt, err := b.pass(ctx, action)
	if err != nil {
		return "", err
	}
	err = b.inTurn(ctx, opts.kind(), func(ctx context.Context) error {
		return b.whileFrozen(ctx, func() (err error) {
			id, err = take(ctx, opts)
			return err
		})
	})
	receipt.done(audit.Outcome{Snapshot: string(id)}, err)
	return id, err
}

func (b *box) takeSnapshot(ctx context.Context, opts SnapshotOptions) (id snapshot.ID, err error) {
	err = b.reading(ctx, nil, func(r *reading) (err error) {
		var m catalog.Manifest
		var secrets *catalog.Secrets
		parent := &b.parent
		if opts.Dir != "" {
			m, parent, err = r.directory(ctx, b.abs(opts.Dir), opts.Exclude)
		} else {
			m, secrets, err = r.whole(ctx, opts.kind(), opts.EvenIfMarked)
		}
		if err != nil {
			return err
		}
		m.Labels, m.Parent = maps.Clone(opts.Labels), *parent
		s, err := r.Record(m, secrets)
		if err != nil {
			return err
		}
		b.keepImage(ctx, r.Tx, s)
		if id = snapshot.ID(s.ID); !opts.isLeaf {
			*parent = s.ID
		}
		return nil
	})
	return id, err
}

// inTurn runs work while nothing else changes the sandbox's mounts or saves it.
// The guest can stall that work, so it is bounded.
func (b *box) inTurn(ctx context.Context, needed Persistence, work func(context.Context) error) error {
	if obstacle, short := keepsLess(b.info.Capabilities, needed); short {
		return fmt.Errorf("%s: %w", b.info.Provider, &obstacle)
	}
	ctx, cancel := b.saveContext(ctx)
	defer cancel()
	defer context.AfterFunc(b.lifetime, cancel)()
	var err error
	select {
	case b.turn <- struct{}{}:
		defer b.endTurn()
		if err = errors.Join(b.Err(), ctx.Err()); err == nil {
			err = work(ctx)
		}
	case <-ctx.Done():
		err = ctx.Err()
	}
	switch {
	case err == nil:
		return nil
	case b.Err() != nil:
		return b.Err()
	case ctx.Err() != nil:
		return context.Cause(ctx)
	}
	return b.explain(err)
}

func (b *box) saveContext(ctx context.Context) (context.Context, context.CancelFunc) {
	timeout := b.shared.cfg.SaveTimeout
	return context.WithTimeoutCause(ctx, timeout, fmt.Errorf("it took more than %v: %w", timeout, context.DeadlineExceeded))
}

func (b *box) endTurn() { <-b.turn }

// beyond is for a step that must be finished even if ctx ends.
func (b *box) beyond(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), b.shared.cfg.SaveTimeout)
	stop := context.AfterFunc(b.lifetime, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// whileFrozen leaves the guest frozen only if it has ended, or is about to.
func (b *box) whileFrozen(ctx context.Context, work func() error) error {
	b.isFrozen.Store(true)
	defer b.isFrozen.Store(false)
	// A thaw that overtook its freeze would leave the guest stopped.
	err := b.insist("stop its commands", b.saver.Freeze)
	if err == nil {
		if err = ctx.Err(); err == nil {
			err = work()
		}
	}
	if b.takesWork() == nil {
		err = errors.Join(err, b.insist("let its commands go on", b.saver.Thaw))
	}
	return err
}

// insist ends a sandbox that does not do what its state depends on.
func (b *box) insist(what string, request func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(b.lifetime, max(time.Minute, b.shared.cfg.KillGrace))
	defer cancel()
	if err := request(ctx); err != nil {
		if b.Err() == nil {
			b.destroy(fmt.Errorf("it did not %s when asked: %v", what, err)) //nolint:errorlint // the caller's context did not end
		}
		return b.Err()
	}
	return nil
}

package sandbox

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
)

func (b *box) Restart(ctx context.Context) (_ Sandbox, err error) {
	ctx, done := b.begin(ctx, "restart")
	defer done(&err)
	switch cause := b.Err(); {
	case cause == nil:
		return nil, invalid("restart", errors.New("the sandbox is running"))
	case !errors.Is(cause, ErrDead), errors.Is(cause, ErrExpired), errors.Is(cause, ErrNotRecorded):
		return nil, fmt.Errorf("restart: %w", cause)
	}
	if err := b.awaitRelease(ctx); err != nil {
		return nil, err
	}
	name := b.Info().Name
	if name == "" {
		return nil, invalid("restart", errors.New("the sandbox kept no files; give it a name, or call Keep while it runs"))
	}
	next, err := b.startSuccessor(ctx, name)
	if err != nil {
		return nil, fmt.Errorf("restart: %w", suggestFilesOnly(err))
	}
	b.passDeadlineTo(next)
	if b.Info().Persistence == Directory {
		next.update(func() {
			next.info.Losses = append(next.info.Losses, "the sandbox kept only its mounts, so all other files are as its image has them")
		})
	}
	if !b.wasKept() {
		return next, nil
	}
	keep := KeepOptions{Filesystem: b.keepLevel == Filesystem, AtClose: b.keepAtClose.Load()}
	if err := next.takeOverKept(ctx, name, keep); err != nil {
		b.shared.cfg.Logger.WarnContext(ctx, "cannot remove a restarted sandbox's kept name", "name", name, "error", err)
	}
	return next, nil
}

// wasKept reports whether a sandbox that has been released was ephemeral, and got its spare name.
func (b *box) wasKept() bool { return b.Info().Name == spareName(b.info.ID) }

// startSuccessor starts a sandbox like this one, which has been released, from the last save of its name.
func (b *box) startSuccessor(ctx context.Context, name string) (*box, error) {
	m := b.manager()
	held, err := m.take(ctx, catalog.Sandbox, name, nil)
	if err != nil {
		return nil, err
	}
	defer held.release()
	head, err := held.Head()
	if err != nil {
		return nil, err
	}
	spec, in := b.bequeath()
	spec.From = snapshot.ID(head.Snapshot)
	in.step, in.log, in.spent, in.manner = resumed, b.info.Log, b.spent(), m.patience()
	in.name, in.volumes, in.fromName, in.createdFrom = held, nil, true, b.createdFrom
	if b.wasKept() {
		spec.Name, spec.Persistence, in.name = "", Ephemeral, nil
		delete(spec.Labels, KeptLabel)
	}
	return m.start(ctx, spec, in)
}

// takeOverKept gives an ephemeral sandbox the losses of the kept name that it started from, and
// removes that name. The name stays if it has remains, which may hold what its last save lacks.
func (b *box) takeOverKept(ctx context.Context, name string, keep KeepOptions) error {
	kept, err := b.manager().List(ctx, map[string]string{KeptLabel: "true"})
	i := slices.IndexFunc(kept, func(l Listing) bool { return l.Name == name })
	if i < 0 {
		return err
	}
	b.update(func() { b.info.Losses = append(b.info.Losses, kept[i].Losses...) })
	if err := b.Keep(ctx, keep); err != nil || kept[i].Unsaved != "" {
		return err
	}
	return b.manager().Remove(ctx, name)
}

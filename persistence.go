package sandbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/store/catalog"
)

func (b *box) SetPersistence(ctx context.Context, level Persistence, name string) (err error) {
	ctx, done := b.begin(ctx, "set-persistence")
	defer done(&err)
	if err := (Spec{Image: b.info.Image, Persistence: level, Name: name}).check(); err != nil {
		return invalid("persistence", err)
	}
	err = b.inTurn(ctx, level, func(ctx context.Context) error {
		switch {
		case b.isPooled.Load():
			return invalid("persistence", errors.New("a pool's member gets its name from its claim"))
		case b.name == nil && level == Ephemeral:
			return nil
		case level == Ephemeral:
			return b.dropName(ctx)
		case b.name == nil:
			return b.takeName(ctx, level, name)
		case name != "" && name != b.name.Name:
			return invalid("persistence", fmt.Errorf("the sandbox is named %q already", b.name.Name))
		case level == Directory && b.info.Persistence > Directory:
			return invalid("persistence", fmt.Errorf("going from %s to %s persistence would lose files", b.info.Persistence, level))
		}
		before := b.info.Persistence
		b.setName(b.name, level)
		if err := b.prepareSalvage(); err != nil {
			b.setName(b.name, before)
			b.note()
			return err
		}
		return nil
	})
	if err != nil {
		return err
	}
	b.remarkSetting("persistence", audit.Run{Name: b.Info().Name, Limits: []string{"persistence=" + level.String()}})
	return nil
}

func (b *box) setName(name *nameLock, level Persistence) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.name, b.info.Name, b.info.Persistence = name, "", level; name != nil {
		b.info.Name = name.Name
	}
	b.spec.Name, b.spec.Persistence = b.info.Name, level
}

func (b *box) takeName(ctx context.Context, level Persistence, wanted string) error {
	if err := b.takesWork(); err != nil {
		return err
	}
	name, err := b.manager().claimName(ctx, request{Spec: Spec{Persistence: level, Name: wanted}}, b.info.ID, nil)
	if err != nil {
		return err
	}
	b.setName(name, level)
	err = b.prepareSalvage()
	if err == nil {
		err = b.saveFirst(ctx)
	}
	if err != nil {
		err = errors.Join(err, name.ClearWriter(b.lease.ID))
		b.setName(nil, Ephemeral)
		name.release()
	}
	b.note()
	return err
}

// saveFirst lets a new name be resumed even if it is never saved again.
func (b *box) saveFirst(ctx context.Context) error {
	return b.whileFrozen(ctx, func() error { return b.save(ctx, min(b.info.Persistence, Filesystem), nil) })
}

func (b *box) dropName(ctx context.Context) error {
	name := b.name
	if err := b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error { return t.Forget(ctx, name.Claim) }); err != nil {
		return err
	}
	b.setName(nil, Ephemeral)
	name.release()
	b.saved, b.hasSaved = nil, false
	b.note()
	return nil
}

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/provider"
)

func (b *box) limits() Limits {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.info.Limits
}

func (b *box) Resize(ctx context.Context, asked Limits) (err error) {
	ctx, done := b.begin(ctx, "resize")
	defer done(&err)
	if err := cmp.Or(b.require(provider.Resize), b.takesWork()); err != nil {
		return err
	}
	engine, ok := b.instance.(provider.Resizer)
	if !ok {
		return fmt.Errorf("%s declares resizing but cannot do it: %w", b.info.Provider, errors.ErrUnsupported)
	}
	err = b.inTurn(ctx, Ephemeral, func(ctx context.Context) error {
		next, err := b.admitLimits(asked)
		if err != nil {
			return err
		}
		defer func() { b.share.Shrink(amountOf(b.info.Limits, b.info.Capabilities)) }()
		if err := b.share.Grow(ctx, amountOf(next, b.info.Capabilities)); err != nil {
			return overBudget(ctx, err)
		}
		if err := engine.Resize(ctx, next); err != nil {
			return err
		}
		b.update(func() {
			b.info.Limits = next
			b.spec.Limits.Memory, b.spec.Limits.CPUs = cmp.Or(asked.Memory, b.spec.Limits.Memory), cmp.Or(asked.CPUs, b.spec.Limits.CPUs)
		})
		b.remarkSetting("resize", audit.Run{Limits: describeLimits(next, Spec{})})
		b.note()
		return nil
	})
	if err != nil {
		return fmt.Errorf("resize: %w", err)
	}
	b.announce(EventResized, nil)
	return nil
}

// admitLimits returns the present ones under those that are asked for.
func (b *box) admitLimits(asked Limits) (Limits, error) {
	next := b.info.Limits
	if err := checkLimits(asked); err != nil {
		return next, invalid("limits", err)
	}
	for _, l := range limits {
		switch v, had := l.get(asked), l.get(next); {
		case v == 0 || v == had:
		case l.feature != provider.MemoryLimit && l.feature != provider.CPULimit:
			return next, invalid("limits", fmt.Errorf("the %s limit cannot be changed", l.name))
		case !b.info.Capabilities.Has(l.feature):
			return next, b.require(l.feature)
		case v == Unlimited || had == 0:
			return next, invalid("limits", fmt.Errorf("a %s limit can be changed, but not added or lifted", l.name))
		default:
			l.set(&next, v)
		}
	}
	if ceiling := b.shared.cfg.Ceiling; ceiling != nil {
		if err := ceiling.narrowLimits(&asked); err != nil {
			return next, fmt.Errorf("%w: %w", ErrOverCeiling, err)
		}
	}
	return next, nil
}

func (b *box) measure() Usage {
	if meter, ok := b.instance.(provider.Meter); ok {
		return meter.Usage()
	}
	return Usage{}
}

func (b *box) Usage(ctx context.Context) (Usage, error) {
	if remote, ok := b.instance.(provider.RemoteMeter); ok && b.info.Capabilities.Remote {
		usage, err := remote.Measure(ctx)
		return usage, cmp.Or(b.Err(), b.explain(err))
	}
	meter, ok := b.instance.(provider.Meter)
	if !ok {
		return Usage{}, cmp.Or(b.Err(), fmt.Errorf("%s cannot measure a sandbox: %w", b.info.Provider, errors.ErrUnsupported))
	}
	var err error
	usage := meter.Usage()
	if b.limits().Disk > 0 {
		usage.Disk, err = meter.DiskUsage(ctx)
	}
	if err := cmp.Or(b.Err(), err); err != nil {
		return Usage{}, err
	}
	return usage, nil
}

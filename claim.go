package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/provider"
)

// A Claim is what makes a pool's member one owner's. Its fields are as in a [Spec],
// and are held to [Config.Ceiling] likewise.
type Claim struct {
	// Namespace has the name, volumes and snapshots. The default is the pool's own.
	Namespace string
	// Name needs the pool's spec to have a Persistence.
	Name string
	// Mounts, Env and Labels are added to the pool's. Commands that the warm-up left
	// running do not see Env, or the placeholders.
	Mounts []Mount
	Env    map[string]string
	Labels map[string]string
	// Egress is all that the sandbox may reach. It is quicker to apply if the pool's
	// spec has a policy, or requires [provider.Egress].
	Egress egress.Policy
	// Lifetime and IdleTimeout, if set, replace the pool's.
	Lifetime, IdleTimeout time.Duration
}

func merged(under, over map[string]string) map[string]string {
	if len(under) == 0 {
		return maps.Clone(over)
	}
	all := maps.Clone(under)
	maps.Copy(all, over)
	return all
}

// Claim returns a live sandbox that nobody has had, and starts one if the pool is
// empty. It never comes back: close it as any other. The context bounds the claim only.
func (p *Pool) Claim(ctx context.Context, c Claim) (_ Sandbox, err error) {
	ctx, done := p.manager.observe(ctx, "claim")
	defer done(&err)
	ctx, leave, err := p.manager.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	m, err := p.manager.In(cmp.Or(c.Namespace, p.manager.space.name))
	if err != nil {
		return nil, err
	}
	b, req, err := p.obtain(ctx, c)
	if err != nil {
		return nil, err
	}
	trace.SpanFromContext(ctx).SetAttributes(b.attributes()...)
	if err := b.bind(ctx, m, req, c); err != nil {
		return nil, errors.Join(cmp.Or(context.Cause(ctx), err), b.discard(errSandboxClosed))
	}
	b.announce(EventClaimed, nil)
	return b, nil
}

// obtain refuses a bad claim before it costs a member.
func (p *Pool) obtain(ctx context.Context, c Claim) (*box, request, error) {
	for ctx.Err() == nil {
		p.mu.Lock()
		t := p.template
		p.mu.Unlock()
		if t == nil {
			return nil, request{}, errPoolClosed
		}
		req, err := t.admit(c)
		if err != nil {
			return nil, req, err
		}
		switch b, isCurrent := p.takeMember(t); {
		case !isCurrent:
		case b == nil:
			if b, err = t.produceFor(ctx); err == nil || t.lifetime.Err() == nil {
				return b, req, err
			}
		case b.share.Keep() && b.isAlive(ctx):
			return b, req, nil
		default:
			_ = b.discard(errRetired) // an event reports it
		}
	}
	return nil, request{}, context.Cause(ctx)
}

// produceFor starts a member for a claim, and gives up if the template is retired meanwhile.
func (t *template) produceFor(claim context.Context) (*box, error) {
	defer t.members.Done()
	ctx, cancel := context.WithCancel(claim)
	defer cancel()
	defer context.AfterFunc(t.lifetime, cancel)()
	b, _, err := t.produce(ctx, inheritance{manner: t.manager.patience()})
	if t.lifetime.Err() == nil {
		return b, err
	}
	if err == nil {
		_ = b.discard(errRetired) // an event reports it
	}
	return nil, errRetired
}

func (t *template) admit(c Claim) (request, error) {
	spec := t.Spec
	spec.Name, spec.Mounts, spec.Egress = c.Name, slices.Concat(spec.Mounts, c.Mounts), c.Egress
	spec.Env, spec.Labels = merged(spec.Env, c.Env), merged(spec.Labels, c.Labels)
	spec.Lifetime, spec.IdleTimeout = cmp.Or(c.Lifetime, spec.Lifetime), cmp.Or(c.IdleTimeout, spec.IdleTimeout)
	req, err := t.manager.admit(spec)
	if err != nil {
		return req, err
	}
	if obstacle, short := keepsLess(t.caps, req.persistenceNeeded()); short {
		return req, fmt.Errorf("%s: %w", spec.Provider, &obstacle)
	}
	if req.usesEgress && !t.caps.Has(provider.Egress) {
		return req, fmt.Errorf("%s: %w", spec.Provider, new(lacks(t.caps, provider.Egress)))
	}
	return req, nil
}

// takeMember returns nil if there is none, and then counts the caller among the template's members.
func (p *Pool) takeMember(t *template) (_ *box, isCurrent bool) {
	defer p.manager.wake()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.template != t {
		return nil, false
	}
	now := time.Now()
	if len(p.idle) == 0 {
		p.stats.Misses, p.stats.Target, p.shrinkAt = p.stats.Misses+1, min(p.stats.Target+1, t.Max), now.Add(shrinkInterval)
		t.members.Add(1)
		return nil, true
	}
	m := p.idle[0]
	close(m.taken)
	p.idle, p.stats.Hits, p.backoff = p.idle[1:], p.stats.Hits+1, 0
	if len(p.idle) == 0 {
		p.refillAt = now
	} else if len(p.idle)+1 == p.stats.Target {
		p.refillAt = now.Add(refillDelay)
	}
	return m.box, true
}

// isAlive is needed because news of a guest's death takes a moment to arrive. To ask
// the guest is slower, and settles any doubt.
func (b *box) isAlive(ctx context.Context) bool {
	if engine, ok := b.instance.(provider.Watchdog); ok && !engine.IsDoomed() {
		return b.Err() == nil
	}
	return b.answers(ctx)
}

func (b *box) answers(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, b.shared.cfg.KillGrace)
	defer cancel()
	_, err := b.instance.Processes().List(ctx)
	return err == nil && b.Err() == nil
}

// bind gives a member its owner.
func (b *box) bind(ctx context.Context, m *Manager, req request, c Claim) error {
	return b.inTurn(ctx, Ephemeral, func(ctx context.Context) error {
		b.isSaved = true // until the caller has it
		name, err := m.claimName(ctx, req, b.info.ID, nil)
		if err != nil {
			return err
		}
		b.changeHands(m, req, name, c.Env)
		var mounts []*mount
		for _, asked := range slices.SortedStableFunc(slices.Values(c.Mounts), func(a, b Mount) int { return strings.Compare(a.Path, b.Path) }) {
			mounts = append(mounts, &mount{Mount: asked})
		}
		if err = b.remarkClaim(c.Env); err == nil {
			err = b.passFirstMounts(ctx, nil, mounts)
		}
		if err == nil && (req.usesEgress || b.gateway.Load() != nil) {
			err = b.applyEgress(ctx, req.Egress)
		}
		for _, m := range mounts {
			if err == nil {
				err = b.mount(ctx, m.Mount)
			}
		}
		if err == nil && len(c.Mounts) > 0 {
			err = b.ensureDir(ctx)
		}
		if err == nil && name != nil {
			err = b.saveFirst(ctx)
		}
		if err == nil {
			err = b.handOver()
		}
		return err
	})
}

func (b *box) changeHands(m *Manager, req request, name *nameLock, env map[string]string) {
	if from := b.manager().space; from != m.space {
		b.lender, b.parent, b.lentMounts = from, "", len(b.mounts)
		for _, mount := range b.mounts {
			mount.parent = ""
		}
	}
	b.owner.Store(m)
	b.mu.Lock()
	defer b.mu.Unlock()
	req.Limits = b.spec.Limits // which the warm-up may have resized
	b.spec, b.name, b.laterEnv = req.Spec, name, maps.Clone(env)
	b.info.Persistence, b.info.Labels = req.Persistence, req.Labels
	if name != nil {
		b.info.Name, b.spec.Name = name.Name, name.Name
	}
}

// borrowForSalvage has the owner's store hold what a salvage of the name needs, since that has no lender.
func (b *box) borrowForSalvage() error {
	if b.lender == nil || b.name == nil && b.wantedSpare() == nil {
		return nil
	}
	ctx, cancel := b.saveContext(b.lifetime)
	defer cancel()
	return b.manager().space.catalog.Do(ctx, func(t *catalog.Tx) error { return b.borrowTrees(ctx, t) })
}

// borrowTrees copies what a member lies on into its owner's store, the first time that is needed.
func (b *box) borrowTrees(ctx context.Context, t *catalog.Tx) error {
	if b.lender == nil {
		return nil
	}
	lowers := []catalog.Checkout{b.base}
	for _, m := range b.mounts[:b.lentMounts] {
		lowers = append(lowers, m.lower)
	}
	for _, lower := range lowers {
		if !lower.Tree.IsZero() {
			kept, err := t.Borrow(ctx, b.lender.catalog, lower.Tree)
			if err != nil {
				return err
			}
			b.borrowed = append(b.borrowed, kept)
		}
	}
	b.lender = nil
	return nil
}

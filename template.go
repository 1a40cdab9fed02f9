package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/provider"
)

// slowBoot makes a memory snapshot worth a try even without a warm-up.
const slowBoot = 250 * time.Millisecond

// A template makes a pool's members for as long as its configuration stands.
type template struct {
	PoolConfig // with Spec admitted, and its provider chosen
	manager    *Manager
	caps       Capabilities
	usesEgress bool

	lifetime context.Context
	retire   context.CancelFunc
	members  sync.WaitGroup

	mu sync.Mutex
	// seed is the snapshot that clones resume, and is zero until there is one.
	seed      scratch
	hasSeeded bool
	isSeeding bool
	// The best times so far. The first cold start may have pulled an image, so only its warm-up counts.
	coldStarts    int
	cold, restore time.Duration
	// size is the memory that a member used at the end of its warm-up.
	size int64
}

func (m *Manager) newTemplate(ctx context.Context, cfg PoolConfig) (*template, error) {
	switch cfg.Max = cmp.Or(cfg.Max, cfg.Min); {
	case cfg.Min < 0 || cfg.Max < max(cfg.Min, 1):
		return nil, invalid("pool", fmt.Errorf("a Min of %d and a Max of %d leave no room for a member", cfg.Min, cfg.Max))
	case cfg.Spec.Name != "" || len(volumesOf(cfg.Spec.Mounts)) > 0:
		return nil, invalid("pool", errors.New("a name or a volume has one owner; give it to the claim"))
	}
	req, _, choice, err := m.place(ctx, cfg.Spec)
	if err != nil {
		return nil, suggestFilesOnly(err)
	}
	t := &template{PoolConfig: cfg, manager: m, caps: choice.caps, usesEgress: req.usesEgress}
	t.Spec = req.Spec
	t.Spec.Provider, t.Spec.Egress = choice.Provider, cfg.Spec.Egress // the ceiling adds its rules at each start
	t.lifetime, t.retire = context.WithCancel(context.Background())
	return t, nil
}

func (t *template) listing() Listing {
	return Listing{Namespace: t.manager.space.name, State: Pooled, Provider: t.Spec.Provider, Image: t.Spec.Image, Labels: t.Spec.clone().Labels}
}

// atOnce has the others wait for the first member, which they may be cloned from.
func (t *template) atOnce(most int) int {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.coldStarts == 0 || t.isSeeding {
		return 1
	}
	return most
}

// produce returns a member that is warm and has no network.
func (t *template) produce(ctx context.Context, in inheritance) (b *box, isClone bool, err error) {
	spec := t.Spec
	in.keepsRoot = spec.Persistence >= Filesystem || spec.KeepFiles
	spec.Persistence, spec.Lifetime, spec.IdleTimeout, in.isPooled = Ephemeral, 0, 0, true
	t.mu.Lock()
	seed, size := t.seed, t.size
	if spec.Pull = spec.Pull && t.coldStarts == 0; t.restore > t.cold {
		seed = scratch{}
	}
	t.mu.Unlock()
	if in.manner == ledger.Spare { // or it would only be recalled again
		if err := t.manager.needRoom(size+startCost, 0); err != nil {
			return nil, false, err
		}
	}
	if seed.id != "" {
		b, err = t.clone(ctx, spec, seed, in)
		if err == nil || ctx.Err() != nil || errors.Is(err, ErrOverBudget) || errors.Is(err, ledger.ErrYielded) {
			return b, err == nil, err
		}
		t.manager.cfg.Logger.Warn("a pool cannot use its snapshot, and starts members afresh", "error", err)
		t.dropSeed()
	}
	b, err = t.startCold(ctx, spec, in)
	return b, false, err
}

func (t *template) clone(ctx context.Context, spec Spec, seed scratch, in inheritance) (*box, error) {
	spec.From, spec.FilesOnly, spec.Mounts, spec.Egress = seed.id, false, nil, egress.Policy{}
	if t.usesEgress {
		spec.Require = append(slices.Clip(spec.Require), provider.Egress)
	}
	in.step, in.parent, in.isScratch = cloned, seed.source, true
	b, err := t.manager.start(ctx, spec, in)
	if err != nil {
		return nil, err
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.restore = min(cmp.Or(t.restore, b.bootTime), b.bootTime)
	return b, nil
}

func (t *template) startCold(ctx context.Context, spec Spec, in inheritance) (*box, error) {
	b, err := t.manager.start(ctx, spec, in)
	if err != nil {
		return nil, err
	}
	began := time.Now()
	if err = t.warmUp(ctx, b); err == nil && t.wantsSeed(b.bootTime, time.Since(began), in.manner == ledger.Spare) {
		t.takeSeed(ctx, b)
	}
	if err == nil && b.gateway.Load() != nil {
		err = b.applyEgress(ctx, egress.Policy{})
	}
	if err = cmp.Or(err, b.Err()); err != nil {
		return nil, errors.Join(err, b.discard(errRetired))
	}
	return b, nil
}

func (t *template) warmUp(ctx context.Context, b *box) error {
	noteSize := sync.OnceFunc(func() {
		size := b.measure().Memory
		t.mu.Lock()
		defer t.mu.Unlock()
		t.size = size
	})
	defer noteSize()
	defer context.AfterFunc(ctx, func() {
		noteSize()
		b.end(errRetired)
	})()
	var err error
	if t.WarmUp != nil {
		err = t.WarmUp(ctx, b)
	}
	switch {
	case ctx.Err() != nil:
		return context.Cause(ctx)
	case err != nil:
		return fmt.Errorf("warm up: %w", err)
	case b.isTainted():
		return fmt.Errorf("%w: a command in the member was given one, which every claim would get", ErrSecret)
	case b.hasLastingState():
		return invalid("warm-up", errors.New("a volume has one owner; give it to the claim"))
	}
	return nil
}

// wantsSeed notes a cold start, and reports whether this member is the one to take a snapshot of.
func (t *template) wantsSeed(boot, warmUp time.Duration, hasTime bool) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	switch t.coldStarts++; t.coldStarts {
	case 1:
		t.cold = warmUp
	case 2:
		t.cold = boot + warmUp
	default:
		t.cold = min(t.cold, boot+warmUp)
	}
	wanted := hasTime && !t.hasSeeded && !t.NoClones && t.caps.Persistence == Memory && (t.WarmUp != nil || t.cold > slowBoot)
	t.hasSeeded, t.isSeeding = t.hasSeeded || wanted, t.isSeeding || wanted
	return wanted
}

func (t *template) takeSeed(ctx context.Context, b *box) {
	seed, err := b.scratchSnapshot(ctx, "pool", SnapshotOptions{Memory: true, Labels: map[string]string{"use": "pool"}})
	if err != nil && ctx.Err() == nil {
		t.manager.cfg.Logger.Warn("a pool cannot take a snapshot, and starts members afresh", "error", err)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.hasSeeded, t.isSeeding = ctx.Err() == nil, false; err == nil {
		t.seed, t.hasSeeded = seed, true
	}
}

func (t *template) dropSeed() {
	t.mu.Lock()
	lease := t.seed.lease
	t.seed = scratch{}
	t.mu.Unlock()
	if lease == nil {
		return
	}
	if err := t.manager.dropScratch(t.lifetime, lease); err != nil {
		t.manager.cfg.Logger.Warn("cannot remove a pool's snapshot", "error", err)
	}
}

// clearUp follows retire.
func (t *template) clearUp() {
	t.members.Wait()
	t.dropSeed()
}

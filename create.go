package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.opentelemetry.io/otel/trace"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// Create starts a sandbox on the provider that [Manager.Route] names. If that
// one fails, no other is tried. The context bounds creation only.
func (m *Manager) Create(ctx context.Context, spec Spec) (_ Sandbox, err error) {
	ctx, done := m.observe(ctx, "create")
	defer done(&err)
	return asSandbox(m.start(ctx, spec, inheritance{manner: m.patience()}))
}

func asSandbox(b *box, err error) (Sandbox, error) {
	if err != nil {
		return nil, suggestFilesOnly(err)
	}
	return b, nil
}

// place is all of a creation that decides.
func (m *Manager) place(ctx context.Context, spec Spec) (req request, o origin, c choice, err error) {
	if spec, o, err = m.inherit(ctx, spec); err != nil {
		return req, o, c, err
	}
	if req, err = m.admit(spec); err != nil {
		return req, o, c, err
	}
	req.resumes = o.isWarm
	c, err = m.choose(ctx, req)
	return req, o, c, err
}

func (m *Manager) start(ctx context.Context, spec Spec, in inheritance) (*box, error) {
	ctx, leave, err := m.enter(ctx)
	if err != nil {
		return nil, err
	}
	defer leave()
	req, o, choice, err := m.place(ctx, spec)
	if err != nil {
		return nil, err
	}
	share, err := m.ledger.Take(ctx, amountOf(choice.Limits, choice.caps), in.manner, in.giveWay)
	if err != nil {
		return nil, overBudget(ctx, err)
	}
	defer share.Settled()
	began := time.Now()
	lease, err := m.state.Acquire(state.Record{Provider: choice.Provider})
	if err != nil {
		share.Release()
		return nil, err
	}
	b := newBox(m, choice.engine, lease)
	b.share, b.isSaved = share, true // until the caller has it
	if err := b.boot(ctx, req, &o, choice, in); err != nil {
		err = cmp.Or(context.Cause(ctx), err)
		b.end(err)
		b.hurry()
		err = errors.Join(err, release(ctx, choice.engine, lease), b.closeLog(err))
		o.release()
		b.name.release()
		share.Release()
		return nil, err
	}
	b.takeOver(o, in)
	trace.SpanFromContext(ctx).SetAttributes(b.attributes()...)
	m.mu.Lock()
	m.sandboxes[b] = struct{}{}
	m.mu.Unlock()
	m.wake()
	go b.supervise()
	err = b.settle(ctx, req, o, in)
	b.bootTime = time.Since(began)
	if err == nil && !in.isPooled {
		err = b.handOver()
	}
	if err != nil {
		b.cancelSalvage()
		b.endTurn()
		err = fmt.Errorf("%s: %w", choice.Provider, b.explain(err))
		return nil, errors.Join(err, b.discard(errSandboxClosed))
	}
	if in.isPooled {
		b.publish()
	}
	b.announce(EventStarted, nil)
	b.endTurn()
	return b, nil
}

func (b *box) describeRequest(req request, choice choice) {
	b.spec, b.info = req.Spec, Info{
		ID: b.lease.ID, Route: choice.Route, Persistence: req.Persistence, Capabilities: choice.caps, Labels: req.Labels,
		Image: req.Image, Created: time.Now(),
	}
	if b.name != nil {
		b.info.Name, b.spec.Name = b.name.Name, b.name.Name
	}
}

func (b *box) describeInstance(instance provider.Instance) {
	learned := instance.Info()
	if b.saver, _ = instance.(provider.Saver); b.saver != nil {
		b.changes = b.saver.Changes
	}
	b.instance, b.info.Created = instance, time.Now()
	b.info.ImageID, b.info.User, b.info.Dir, b.info.Caveats = learned.ImageID, learned.User, learned.Dir, learned.Caveats
	b.remarkReady(learned)
}

// handOver is the last step, in turn, before a caller has the sandbox.
func (b *box) handOver() error {
	b.isPooled.Store(false)
	if err := b.prepareSalvage(); err != nil {
		b.cancelSalvage()
		return err
	}
	b.isSaved = false
	b.startClocks()
	return nil
}

// claimName returns nil for a sandbox that needs none.
func (m *Manager) claimName(ctx context.Context, req request, id string, held *nameLock) (*nameLock, error) {
	if req.Persistence == Ephemeral {
		return nil, nil
	}
	name, err := m.take(ctx, catalog.Sandbox, cmp.Or(req.Name, id), held)
	if err != nil || held != nil {
		return name, err
	}
	if _, err := name.Head(); !errors.Is(err, ErrNotFound) {
		name.release()
		return nil, cmp.Or(err, fmt.Errorf("sandbox %q %w; resume or remove it", name.Name, ErrExists))
	}
	return name, nil
}

// boot gives the box its name, its log and its instance.
func (b *box) boot(ctx context.Context, req request, o *origin, choice choice, in inheritance) (err error) {
	m := b.manager()
	if b.name, err = m.claimName(ctx, req, b.lease.ID, in.name); err != nil {
		return err
	}
	b.describeRequest(req, choice)
	b.isPooled.Store(in.isPooled)
	if err := b.gather(ctx, o, req, in); err != nil {
		return err
	}
	if err := b.openLog(ctx, req, in); err != nil {
		return err
	}
	if err := b.passFirstMounts(ctx, req.Binds, slices.Concat(o.held, o.fresh)); err != nil {
		return err
	}
	cfg := provider.Config{
		ID: b.lease.ID, Dirs: b.lease.Dirs, KeepMark: journalNote.Path(b.lease),
		Image: req.image.String(), Pull: req.Pull, Base: o.base.Dir, BaseSource: m.space.catalog.Source(o.base.Tree),
		Env: req.Env, User: req.User, Dir: req.Dir, FirstMounts: len(o.held) + len(o.fresh),
		Limits: choice.Limits, GPUs: req.GPUs, Binds: req.Binds, AllowNewPrivileges: req.AllowNewPrivileges,
		Progress: m.cfg.Progress, Observe: b.observer(), KeepsRoot: req.Persistence >= Filesystem || req.KeepFiles || in.keepsRoot,
	}
	if !req.FilesOnly {
		cfg.ImageID = o.from.ImageID
	}
	if o.isWarm {
		if cfg.Resume, err = m.prepareResume(ctx, o, needsOf(req.Spec, choice.Limits)); err != nil {
			return err
		}
	}
	stopSync := b.syncLogSoon()
	instance, err := choice.engine.Start(ctx, cfg)
	stopSync()
	if o.isWarm && err == nil && !in.fromName && !in.isScratch { // those are not restored again
		o.memory.keepWarm()
	}
	if o.isWarm && !o.from.Memory.Shared {
		o.memory.release()
		o.memory = nil
	}
	if err != nil {
		return fmt.Errorf("%s: %w", choice.Provider, err)
	}
	b.describeInstance(instance)
	return nil
}

// takeOver makes what the sandbox started with its own to release.
func (b *box) takeOver(o origin, in inheritance) {
	b.base, b.memory, b.isBasePrivate = o.base, o.memory, in.fromName
	if b.parent = o.from.ID; in.fromName || in.isScratch {
		b.parent = o.from.Parent
	}
	b.identity, b.info.Marked = in.identity, o.secrets.Marked
	for name, values := range in.late {
		b.late[name] = slices.Clone(values)
	}
	b.hideGuessedSecrets(o.secrets.Masked)
	b.inheritLosses(b.name)
	for _, held := range o.held {
		b.adopt(held)
	}
}

// settle does all that must come before the caller, or a resumed process, sees the sandbox.
func (b *box) settle(ctx context.Context, req request, o origin, in inheritance) (err error) {
	if b.saver == nil && b.info.Capabilities.Persistence > Ephemeral {
		err = fmt.Errorf("it declares persistence but cannot save: %w", errors.ErrUnsupported)
	}
	if err == nil && len(o.secrets.Gateway) > 0 {
		b.identity, req.usesEgress = new(egress.Identity), true
		err = b.identity.UnmarshalBinary(o.secrets.Gateway)
	}
	if err == nil && req.usesEgress {
		err = b.applyEgress(ctx, req.Egress)
	}
	if err == nil && o.isWarm {
		err = b.thawResumed(ctx, o)
	} else if err == nil {
		err = b.restoreOwners(ctx, b.base, "/")
	}
	for _, m := range o.fresh {
		if err == nil {
			if err = b.attach(ctx, m); err != nil {
				err = fmt.Errorf("mount %s: %w", m.Path, err)
			}
		}
		if err != nil {
			m.release()
		}
	}
	if err == nil && len(o.fresh) > 0 {
		err = b.ensureDir(ctx)
	}
	if err == nil && b.name != nil && !in.fromName {
		// The journal comes first, so that a name is neither made nor rolled back if that fails.
		if err := b.writeJournal(b.late, nil); err != nil {
			return err
		}
		return b.recordStart(ctx, o)
	}
	return err
}

// thawResumed lets the processes of a memory snapshot go on, once what they write can be salvaged.
func (b *box) thawResumed(ctx context.Context, o origin) error {
	if err := b.writeJournal(b.late, nil); err != nil {
		return err
	}
	if err := b.saver.Thaw(ctx); err != nil {
		return err
	}
	b.resumeTimeouts(o.secrets.Timeouts)
	return nil
}

// ensureDir makes the working directory again if a mount has covered it.
func (b *box) ensureDir(ctx context.Context) error {
	if !slices.ContainsFunc(b.mounts, func(m *mount) bool { return m.Path != b.info.Dir && tree.Within(m.Path, b.info.Dir) }) {
		return nil
	}
	return b.instance.Files("").Mkdir(ctx, b.info.Dir, 0o755)
}

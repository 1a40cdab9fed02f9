package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/catalog"
	"github.com/sandbox/sandbox/internal/state"
	"github.com/sandbox/sandbox/internal/tree"
	"github.com/sandbox/sandbox/provider"
)

// Create starts a sandbox on the provider that [Manager.Route] names. If that
// one fails, no other is tried. The context bounds creation only.
func (m *Manager) Create(ctx context.Context, spec Spec) (Sandbox, error) {
	return asSandbox(m.start(ctx, spec, inheritance{}))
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
	lease, err := m.state.Acquire(state.Record{Provider: choice.Provider})
	if err != nil {
		return nil, err
	}
	name, err := m.claimName(req, lease.ID, in.name)
	var instance provider.Instance
	if err == nil {
		instance, err = m.boot(ctx, req, &o, choice, lease, in)
	}
	if err != nil {
		if ctx.Err() != nil {
			err = context.Cause(ctx)
		}
		err = errors.Join(err, release(ctx, choice.engine, lease))
		o.release()
		name.release()
		return nil, err
	}

	b := newBox(m, req, choice, lease, instance, name)
	b.takeOver(o, in)
	m.mu.Lock()
	m.sandboxes[b] = struct{}{}
	m.mu.Unlock()
	go b.supervise(req.Lifetime)
	err = b.settle(ctx, req, o, in)
	if b.isSaved.Store(err != nil); err != nil {
		b.endTurn()
		return nil, errors.Join(fmt.Errorf("%s: %w", choice.Provider, b.explain(err)), b.discard(errSandboxClosed))
	}
	b.endTurn()
	return b, nil
}

// claimName returns nil for a sandbox that needs none.
func (m *Manager) claimName(req request, id string, held *claim) (*claim, error) {
	if req.Persistence == Ephemeral {
		return nil, nil
	}
	name, err := m.space.take(catalog.Sandbox, cmp.Or(req.Name, id), held)
	if err != nil || held != nil {
		return name, err
	}
	if _, err := name.Head(); !errors.Is(err, ErrNotFound) {
		name.release()
		return nil, cmp.Or(err, fmt.Errorf("sandbox %q %w; resume or remove it", name.Name, ErrExists))
	}
	return name, nil
}

func (m *Manager) boot(ctx context.Context, req request, o *origin, choice choice, lease *state.Lease, in inheritance) (_ provider.Instance, err error) {
	if err := m.gather(ctx, o, req, in); err != nil {
		return nil, err
	}
	cfg := provider.Config{
		ID: lease.ID, Dirs: lease.Dirs, Keep: req.Persistence > Ephemeral || slices.ContainsFunc(req.Mounts, func(m Mount) bool { return m.Volume != "" }),
		Image: req.image.String(), Pull: req.Pull, Base: o.base.Dir, Env: req.Env, User: req.User, Dir: req.Dir,
		Limits: choice.Limits, Binds: req.Binds, AllowNewPrivileges: req.AllowNewPrivileges,
		Progress: m.cfg.Progress,
	}
	if !req.FilesOnly {
		cfg.ImageID = o.from.ImageID
	}
	if o.isWarm {
		if cfg.Resume, err = m.prepareResume(ctx, o, needsOf(req.Spec, choice.Limits)); err != nil {
			return nil, err
		}
	}
	instance, err := choice.engine.Start(ctx, cfg)
	if o.isWarm && !o.from.Memory.Shared {
		o.memory.release()
		o.memory = nil
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", choice.Provider, err)
	}
	return instance, nil
}

// takeOver makes what the sandbox started with its own to release.
func (b *box) takeOver(o origin, in inheritance) {
	b.base, b.memory, b.isBasePrivate = o.base, o.memory, in.fromName
	if b.parent = o.from.ID; in.fromName {
		b.parent = o.from.Parent
	}
	b.identity, b.info.Marked = in.identity, o.secrets.Marked
	for name, values := range in.late {
		b.late[name] = slices.Clone(values)
	}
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
		err = b.saver.Thaw(ctx)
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
	if err == nil && slices.ContainsFunc(o.fresh, func(m *mount) bool { return tree.Within(m.Path, b.info.Dir) }) {
		err = b.instance.Files("").Mkdir(ctx, b.info.Dir, 0o755)
	}
	if err == nil && b.name != nil && !in.fromName {
		err = b.recordStart(ctx, o)
	}
	return err
}

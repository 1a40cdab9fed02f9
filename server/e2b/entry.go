package e2b

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox"
)

// A record is a sandbox as the API knows it. Its ID is its name in the manager.
type record struct {
	ID       string `json:"id"`
	Template string `json:"template"`
	// Origin is what the client named: the template, or a snapshot of it.
	Origin       string `json:"origin"`
	AccessToken  string `json:"accessToken"`
	TrafficToken string `json:"trafficToken"`
	// Idempotency is the key of the request that created it.
	Idempotency string `json:"idempotency,omitzero"`
	// Request is the digest of what that asked for.
	Request string `json:"request,omitzero"`

	Metadata map[string]string `json:"metadata,omitempty"`
	Env      map[string]string `json:"env,omitempty"`
	Volumes  []volumeMount     `json:"volumes,omitempty"`
	Limits   sandbox.Limits    `json:"limits"`
	Network  network           `json:"network"`
	// MayGainPrivileges is as its template was. A resume takes it away if the template has lost it.
	MayGainPrivileges bool `json:"mayGainPrivileges,omitzero"`
	// IsPublicByDefault says that its ports are public by [Options.PublicPorts], and not at the client's request.
	IsPublicByDefault bool `json:"publicByDefault,omitzero"`

	// Losses are sentences for the client, oldest first. No command has shown the last UntoldLosses yet.
	Losses       []string `json:"losses,omitempty"`
	UntoldLosses int      `json:"untoldLosses,omitzero"`

	AutoPause       bool `json:"autoPause,omitzero"`
	AutoPauseMemory bool `json:"autoPauseMemory,omitzero"`
	AutoResume      bool `json:"autoResume,omitzero"`
	// Timeout is the last that the client gave, which an automatic resume uses again.
	Timeout   time.Duration `json:"timeout"`
	StartedAt time.Time     `json:"startedAt"`
	EndAt     time.Time     `json:"endAt"`
}

// An entry is a sandbox that is running or paused.
type entry struct {
	server *Server
	tenant *tenant
	// turn is a lock on all changes, that a request can give up on.
	turn   chan struct{}
	isGone bool
	// The record is replaced whole. There is no guest while it is paused.
	record atomic.Pointer[record]
	guest  atomic.Pointer[guest]
}

func (s *Server) newEntry(t *tenant, r record) *entry {
	e := &entry{server: s, tenant: t, turn: make(chan struct{}, 1)}
	e.record.Store(&r)
	return e
}

func (s *Server) add(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sandboxes[e.id()] = e
}

func (e *entry) id() string { return e.record.Load().ID }

func (e *entry) shelf() shelf[record] { return shelfOf[record](e.server, e.tenant, "sandboxes") }

// loadSandboxes drops the records of those that have nothing to resume.
func (s *Server) loadSandboxes(ctx context.Context, _ *sandbox.Manager) error {
	for _, t := range s.tenants {
		saved, err := t.manager.List(ctx, nil)
		records, readErr := shelfOf[record](s, t, "sandboxes").all()
		if err := errors.Join(err, readErr); err != nil {
			return err
		}
		listings := map[string]*sandbox.Listing{}
		for _, l := range saved {
			listings[l.Name] = &l
		}
		for _, r := range records {
			if r.IsPublicByDefault && !s.opts.PublicPorts { // now, since a visitor could resume it
				r.IsPublicByDefault, r.Network.AllowPublicTraffic = false, false
			}
			if e := s.newEntry(t, r); listings[r.ID] != nil {
				e.noteLosses(listings[r.ID].Losses)
				s.add(e)
				t.sandboxes.Add(1)
			} else if err := e.shelf().remove(r.ID); err != nil {
				return err
			}
		}
	}
	return nil
}

// inTurn runs work while nothing else changes the sandbox.
func (e *entry) inTurn(ctx context.Context, work func() error) error {
	select {
	case e.turn <- struct{}{}:
		defer func() { <-e.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if g := e.guest.Load(); g != nil && g.Err() != nil {
		e.noteEnd(g)
	}
	if e.isGone {
		return notFound(e.id())
	}
	return work()
}

// whileRunning is inTurn for work that a paused sandbox cannot do.
func (e *entry) whileRunning(ctx context.Context, work func(*guest) error) error {
	return e.inTurn(ctx, func() error {
		if g := e.guest.Load(); g != nil {
			return work(g)
		}
		return refusal(http.StatusConflict, "sandbox %s is paused; connect to it first", e.id())
	})
}

// All that follows, but watch, needs the turn.

func (e *entry) update(change func(*record)) error {
	next := *e.record.Load()
	change(&next)
	err := e.shelf().put(next.ID, next)
	if err == nil {
		e.record.Store(&next)
	}
	return err
}

func (e *entry) setTimeout(timeout time.Duration) error {
	err := e.update(func(r *record) { r.Timeout, r.EndAt = timeout, time.Now().Add(timeout) })
	select {
	case e.guest.Load().rescheduled <- struct{}{}:
	default:
	}
	return err
}

// adopt makes a sandbox that has just started the entry's. Its caller is counted in the server's work.
func (e *entry) adopt(sb sandbox.Sandbox) {
	g := &guest{Sandbox: sb, rescheduled: make(chan struct{}, 1), tenant: e.tenant, entry: e}
	e.noteLosses(sb.Info().Losses)
	e.guest.Store(g)
	e.server.work.Go(func() { e.watch(g) })
}

// noteEnd leaves the sandbox paused if it has a save, as it does even when it has died.
func (e *entry) noteEnd(g *guest) {
	<-g.Done()
	if e.guest.Load() != g {
		return
	}
	e.tenant.stored.forget()
	e.tenant.hasGarbage.Store(true) // the save before
	info := g.Info()
	if errors.Is(g.Err(), sandbox.ErrDead) {
		e.forgetLosses(info.Losses) // each death is news, even if it is told in the same words
	}
	e.noteLosses(info.Losses)
	e.guest.Store(nil)
	if info.Name == "" {
		_ = e.forget() // the next server drops the record
	}
}

func (e *entry) forget() error {
	s := e.server
	s.mu.Lock()
	delete(s.sandboxes, e.id())
	s.mu.Unlock()
	e.isGone = true
	e.tenant.sandboxes.Add(-1)
	return e.shelf().remove(e.id())
}

// kill keeps only what the sandbox wrote in its volumes.
func (e *entry) kill(ctx context.Context) error {
	var unsaved error
	if g := e.guest.Load(); g != nil {
		_ = g.SetPersistence(ctx, sandbox.Ephemeral, "") // then its save is removed below
		unsaved = g.Close()
		e.guest.Store(nil)
	}
	if err := e.tenant.manager.Remove(ctx, e.id()); err != nil && !errors.Is(err, sandbox.ErrNotFound) {
		return err
	}
	e.tenant.hasGarbage.Store(true)
	if len(e.record.Load().Volumes) > 0 {
		e.tenant.stored.forget()
	}
	if err := e.forget(); err != nil || len(e.record.Load().Volumes) == 0 {
		return err
	}
	return unsaved
}

func (e *entry) pause(ctx context.Context, g *guest, withMemory bool) error {
	level := g.Info().Persistence
	switch {
	case level == sandbox.Ephemeral:
		return unsupported("pausing a sandbox on this engine")
	case withMemory && level != sandbox.Memory:
		return unsupported("keeping this template's memory; pause it without")
	case !withMemory && level == sandbox.Memory:
		if err := g.SetPersistence(ctx, sandbox.Filesystem, ""); err != nil {
			return err
		}
	}
	err := g.Pause(ctx)
	if g.Err() == nil {
		return errors.Join(err, g.SetPersistence(context.WithoutCancel(ctx), level, ""))
	}
	e.noteEnd(g)
	if errors.Is(err, sandbox.ErrNotSaved) && len(e.record.Load().Losses) > 0 {
		return nil // it is paused, and its losses name what the save left out
	}
	return err
}

func (e *entry) resume(ctx context.Context, timeout time.Duration, withMemory bool) error {
	r := e.record.Load()
	t := e.server.templates[r.Template]
	if t == nil {
		return refusal(http.StatusConflict, "the template %q of sandbox %s has been removed", r.Template, r.ID)
	}
	if err := e.server.checkDisk(ctx, e.tenant, overdraft); err != nil {
		return err
	}
	// The operator may allow less than when it was paused.
	allowed, limits := e.server.narrowed(t, r.Network), e.server.clamped(t, r.Limits)
	limits.Disk = noMoreThan(limits.Disk, r.Limits.Disk)
	limits.Processes = noMoreThan(limits.Processes, r.Limits.Processes)
	mayGainPrivileges := r.MayGainPrivileges && t.spec.AllowNewPrivileges
	policy, err := e.server.policyOf(t, allowed)
	if err != nil {
		return err
	}
	sb, err := e.tenant.manager.Resume(ctx, r.ID, sandbox.Spec{
		Reset:     sandbox.ResetNewPrivileges | sandbox.ResetGPUs | sandbox.ResetEnv | sandbox.ResetEngine,
		Isolation: t.spec.Isolation, Provider: t.spec.Provider, Require: t.spec.Require,
		Persistence: t.spec.Persistence, FilesOnly: !withMemory,
		Limits: limits, GPUs: t.spec.GPUs, AllowNewPrivileges: mayGainPrivileges,
		Egress: policy, Binds: append([]sandbox.Bind{}, t.spec.Binds...), Env: merged(t.spec.Env, r.Env),
	})
	if errors.Is(err, sandbox.ErrNotFound) { // its operator has removed it
		return errors.Join(notFound(r.ID), e.forget())
	}
	if err != nil {
		return err
	}
	now := time.Now()
	if err := e.update(func(r *record) {
		r.StartedAt, r.Timeout, r.EndAt, r.Network, r.Limits = now, timeout, now.Add(timeout), allowed, limits
		r.MayGainPrivileges = mayGainPrivileges
	}); err != nil {
		return errors.Join(err, sb.Close())
	}
	e.tenant.stored.forget() // its files have been unpacked
	e.adopt(sb)
	return nil
}

// noMoreThan returns a template's limit, or the one that a sandbox had if that is lower. Zero is none.
func noMoreThan[T int | int64](allowed, had T) T {
	if had <= 0 {
		return allowed
	}
	return min(allowed, had)
}

// watch measures a guest and keeps its deadline, until it or the server ends.
func (e *entry) watch(g *guest) {
	ctx, samples := e.server.lifetime, time.Tick(sampleInterval)
	var written int64
	for e.guest.Load() == g {
		select {
		case <-ctx.Done():
			return
		case <-g.rescheduled:
		case <-samples:
			g.sample(ctx)
			if g.disk.Load() > written {
				e.pauseIfOverdrawn(ctx, g)
			}
			written = g.disk.Load()
		case <-g.Done():
			_ = e.inTurn(ctx, func() error { return nil }) // which notes the end
		case <-time.After(time.Until(e.record.Load().EndAt)):
			_ = e.inTurn(ctx, func() error { return e.expire(ctx, g) }) // the manager's events report a failure
		}
	}
}

func (e *entry) expire(ctx context.Context, g *guest) error {
	r := e.record.Load()
	switch {
	case e.guest.Load() != g, time.Now().Before(r.EndAt):
		return nil
	case !r.AutoPause:
		return e.kill(context.WithoutCancel(ctx))
	case e.pause(ctx, g, r.AutoPauseMemory) == nil:
		return nil
	}
	defer e.noteEnd(g)
	return g.Close() // which saves what it can, so that a guest cannot stay by spoiling its pause
}

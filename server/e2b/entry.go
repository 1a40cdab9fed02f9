package e2b

import (
	"context"
	"errors"
	"net/http"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/sandbox/sandbox"
)

// A record is what E2B's API knows of a sandbox that the library does not. It is stored as a file. Its ID is
// the sandbox's name in the manager.
type record struct {
	ID       string `json:"id"`
	Template string `json:"template"`
	// Origin is what the client named: the template, or a snapshot of it.
	Origin string `json:"origin"`
	// Built is set if the sandbox stems from a template that its tenant has built.
	Built        builtImage `json:"built,omitzero"`
	AccessToken  string     `json:"accessToken"`
	TrafficToken string     `json:"trafficToken"`
	// Idempotency is the key of the request that created the sandbox.
	Idempotency string `json:"idempotency,omitzero"`
	// Request is the digest of that request's body.
	Request string `json:"request,omitzero"`

	Metadata map[string]string `json:"metadata,omitempty"`
	Env      map[string]string `json:"env,omitempty"`
	Volumes  []volumeMount     `json:"volumes,omitempty"`
	Limits   sandbox.Limits    `json:"limits"`
	Network  network           `json:"network"`
	// MayGainPrivileges is copied from the template. A resume clears it if the template no longer allows that.
	MayGainPrivileges bool `json:"mayGainPrivileges,omitzero"`
	// IsPublicByDefault says that the ports are public by [Options.PublicPorts], and not at the client's request.
	IsPublicByDefault bool `json:"publicByDefault,omitzero"`

	// Losses are sentences for the client, oldest first. No command has shown the last UnreportedLosses yet.
	Losses           []string `json:"losses,omitempty"`
	UnreportedLosses int      `json:"untoldLosses,omitzero"`

	// IsRunning says that neither a client, a timeout nor a failure has ended the sandbox's last run. If it has no
	// instance all the same, the last server's end has.
	IsRunning bool `json:"running,omitzero"`

	AutoPause       bool `json:"autoPause,omitzero"`
	AutoPauseMemory bool `json:"autoPauseMemory,omitzero"`
	AutoResume      bool `json:"autoResume,omitzero"`
	// Timeout is the last that the client gave, which an automatic resume uses again.
	Timeout   time.Duration `json:"timeout"`
	StartedAt time.Time     `json:"startedAt"`
	EndAt     time.Time     `json:"endAt"`
}

// An entry is a sandbox that a client can name. It holds what E2B adds to a sandbox, and has no state of its
// own: the library's handle says whether the sandbox is running, and a sandbox that is not running is paused.
// A sandbox that has been killed has no entry in the server.
type entry struct {
	server *Server
	tenant *tenant
	// lock is full while a request or the timeout changes the sandbox. It is a channel so that a waiting
	// request can give up. The methods that end in Locked need it, as does any write to the fields below.
	lock chan struct{}
	// record is replaced whole, so that it can be read without the lock.
	record atomic.Pointer[record]
	// instance has the library's handle, from a creation or a resume until releaseLocked drops it.
	instance atomic.Pointer[instance]
}

// newEntry returns an entry that has no instance, and that the server does not list yet.
func (s *Server) newEntry(t *tenant, r record) *entry {
	e := &entry{server: s, tenant: t, lock: make(chan struct{}, 1)}
	e.record.Store(&r)
	return e
}

// add makes e known to clients.
func (s *Server) add(e *entry) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sandboxes[e.id()] = e
}

// liveInstance returns the sandbox's instance, or nil once the library has finished with it.
func (e *entry) liveInstance() *instance {
	inst := e.instance.Load()
	if inst == nil {
		return nil
	}
	select {
	case <-inst.Done():
		return nil
	default:
		return inst
	}
}

func (e *entry) id() string { return e.record.Load().ID }

func (e *entry) recordStore() recordStore[record] {
	return recordStoreOf[record](e.server, e.tenant, "sandboxes")
}

// loadSandboxes makes an entry of each record that an earlier server left.
func (s *Server) loadSandboxes(ctx context.Context) error {
	for _, t := range s.tenants {
		if err := s.loadSandboxesOf(ctx, t); err != nil {
			return err
		}
	}
	return nil
}

// maxAdopting bounds the adoptions that go on at once.
const maxAdopting = 16

// loadSandboxesOf loads one tenant's records, adopts the sandboxes that still run, and removes those for which the
// manager has nothing to resume.
func (s *Server) loadSandboxesOf(ctx context.Context, t *tenant) error {
	saved, err := t.manager.List(ctx, nil)
	if err != nil {
		return err
	}
	listings := map[string]sandbox.Listing{}
	for _, listing := range saved {
		listings[listing.Name] = listing
	}
	store := recordStoreOf[record](s, t, "sandboxes")
	records, err := store.all()
	if err != nil {
		return err
	}
	var adopting errgroup.Group
	adopting.SetLimit(maxAdopting)
	defer adopting.Wait() //nolint:errcheck // this is for an early return, which has its own error
	for _, r := range records {
		listing, isSaved := listings[r.ID]
		if !isSaved {
			if err := store.remove(r.ID); err != nil {
				return err
			}
			continue
		}
		// The ports are closed now and not at the resume, since a visitor to a public port could cause a resume.
		if r.IsPublicByDefault && !s.opts.PublicPorts {
			r.IsPublicByDefault = false
			r.Network.AllowPublicTraffic = false
		}
		e := s.newEntry(t, r)
		e.recordLossesLocked(listing.Losses) // nothing else can reach e yet
		s.add(e)
		t.sandboxes.Add(1)
		if listing.State == sandbox.Detached {
			adopting.Go(func() error { return e.withLock(ctx, func(*instance) error { return e.adoptLocked(ctx) }) })
		}
	}
	return adopting.Wait()
}

// adoptLocked takes over a sandbox that an earlier server left running. One that the operator's settings no longer
// allow is paused.
func (e *entry) adoptLocked(ctx context.Context) error {
	id := e.id()
	err := e.resumeLocked(ctx, resumption{keepsTimeout: true, withMemory: true})
	if err == nil || ctx.Err() != nil {
		return err
	}
	e.server.opts.Logger.WarnContext(ctx, "a running sandbox cannot be adopted, and is paused", "id", id, "error", err)
	if err := e.tenant.manager.Stop(ctx, id); err != nil {
		e.server.opts.Logger.WarnContext(ctx, "cannot pause a sandbox", "id", id, "error", err)
	}
	return nil
}

// withLock calls work with e.lock held, and gives it the running instance, or nil if the sandbox is paused.
// If the library has ended the instance, withLock first waits for the save.
func (e *entry) withLock(ctx context.Context, work func(*instance) error) error {
	select {
	case e.lock <- struct{}{}:
		defer func() { <-e.lock }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if inst := e.instance.Load(); inst != nil && inst.Err() != nil {
		e.releaseLocked(inst)
	}
	if e.server.find(e.id()) != e { // killed while this call waited
		return notFound(e.id())
	}
	return work(e.instance.Load())
}

// refresh waits for any change that is under way, and brings the record up to date with the library.
func (e *entry) refresh(ctx context.Context) error {
	return e.withLock(ctx, func(*instance) error { return nil })
}

// whileRunning is like withLock, but refuses a paused sandbox.
func (e *entry) whileRunning(ctx context.Context, work func(*instance) error) error {
	return e.withLock(ctx, func(inst *instance) error {
		if inst == nil {
			return statusError(http.StatusConflict, "sandbox %s is paused; connect to it first", e.id())
		}
		return work(inst)
	})
}

// updateLocked changes the record, on the disk first. If that fails, the old record stays.
func (e *entry) updateLocked(change func(*record)) error {
	next := *e.record.Load()
	change(&next)
	if err := e.recordStore().put(next.ID, next); err != nil {
		return err
	}
	e.record.Store(&next)
	return nil
}

// attachLocked gives the entry a sandbox that has just been created or resumed. The caller must be counted
// in the server's work, so that Shutdown cannot miss the goroutine that starts here.
func (e *entry) attachLocked(sb sandbox.Sandbox, woken time.Time) {
	inst := &instance{Sandbox: sb, woken: woken, rescheduled: make(chan struct{}, 1), tenant: e.tenant, entry: e}
	e.recordLossesLocked(sb.Info().Losses)
	e.instance.Store(inst)
	e.server.work.Go(func() { e.supervise(inst) })
}

// releaseLocked waits until the library has finished with an instance that has ended, records its losses,
// and drops it. A sandbox with a name has a save, even if it died, and so counts as paused. A sandbox without
// a name is unregistered.
func (e *entry) releaseLocked(inst *instance) {
	<-inst.Done()
	if e.instance.Load() != inst { // released already
		return
	}
	e.tenant.stored.invalidate()
	e.tenant.hasGarbage.Store(true) // the new save has replaced an older save
	info := inst.Info()
	if errors.Is(inst.Err(), sandbox.ErrDead) {
		e.dropToldLossesLocked(info.Losses) // each death is reported, even in the same words as the last
	}
	e.recordLossesLocked(info.Losses)
	e.instance.Store(nil)
	if info.Name == "" {
		_ = e.unregisterLocked() // if the record stays, the next server removes it
	} else if !errors.Is(inst.Err(), sandbox.ErrDetached) {
		e.markPausedLocked()
	}
}

// markPausedLocked keeps requests from waking the sandbox, unless it has autoResume.
func (e *entry) markPausedLocked() {
	paused := *e.record.Load()
	paused.IsRunning = false
	e.record.Store(&paused)
	_ = e.recordStore().put(paused.ID, paused) // at worst, a request to the next server wakes it
}

// unregisterLocked removes the entry from the server, and its record from the disk.
func (e *entry) unregisterLocked() error {
	s := e.server
	s.mu.Lock()
	delete(s.sandboxes, e.id())
	s.mu.Unlock()
	e.tenant.sandboxes.Add(-1)
	return e.recordStore().remove(e.id())
}

// killLocked deletes the sandbox, and keeps only what it wrote in its volumes. inst is nil if the sandbox
// is not running.
func (e *entry) killLocked(ctx context.Context, inst *instance) error {
	var closeErr error
	if inst != nil {
		_ = inst.SetPersistence(ctx, sandbox.Ephemeral, "") // if this fails, Remove deletes the needless save
		closeErr = inst.Close()
		e.instance.Store(nil)
	}
	if err := e.tenant.manager.Remove(ctx, e.id()); err != nil && !errors.Is(err, sandbox.ErrNotFound) {
		return err
	}
	e.tenant.hasGarbage.Store(true)
	hasVolumes := len(e.record.Load().Volumes) > 0
	if hasVolumes {
		e.tenant.stored.invalidate()
	}
	if err := e.unregisterLocked(); err != nil {
		return err
	}
	if hasVolumes { // a failed save matters only for the volumes
		return closeErr
	}
	return nil
}

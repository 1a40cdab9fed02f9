package far

import (
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"runtime"
	"time"

	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/internal/sys/wake"
	"github.com/sandbox/sandbox/provider"
)

// A sandbox has a lease on the far side too, under the same id. Its holder has the lease while it runs. From then on
// the lease is abandoned, with the sandbox's files, until the near side has fetched those or says that it has no need
// to.

const (
	// layersNote is how many layers the sandbox may have. Its file is also the engine's [provider.Config.KeepMark],
	// since the far side cannot know whether a near side that has gone wanted the files.
	layersNote = state.Note[int]("layers.json")
	// abandonedNote is when the lease was first found with no holder.
	abandonedNote = state.Note[time.Time]("abandoned.json")
	// stopSocket is in the lease's directory. A connection there has the holder stop the sandbox, and abandon the lease.
	stopSocket = "stop.sock"

	// keepTime is how long an abandoned lease waits for its near side.
	keepTime = 30 * 24 * time.Hour
)

// probe says what an engine can do for a near side.
func (h *holder) probe(ctx context.Context, name string) (via.Probed, error) {
	e, err := h.engine(name)
	if err != nil {
		return via.Probed{}, err
	}
	caps, obstacle := e.Capabilities(ctx)
	caps.Arch = runtime.GOARCH
	if caps.Persistence == provider.Memory && !hostfs.IsInMemory(h.opts.MemoryDir) {
		caps.Persistence = provider.Filesystem
		caps.NoMorePersistence = provider.Obstacle{
			Reason: "the far side's " + h.opts.MemoryDir + " is not a tmpfs, so a memory image would reach a disk",
			Remedy: "set SANDBOX_MEMORY_DIR there",
		}
	}
	return via.Probed{Capabilities: caps, Obstacle: obstacle}, nil
}

func (h *holder) engine(name string) (*engine.Engine, error) {
	e := h.engines.Named(name)
	if e == nil {
		return nil, fmt.Errorf("%w: the far side has no engine %.40q", errors.ErrUnsupported, name)
	}
	return e, nil
}

// probedEngine returns an engine that is ready to start or salvage a sandbox.
func (h *holder) probedEngine(ctx context.Context, name string) (*engine.Engine, error) {
	e, err := h.engine(name)
	if err != nil {
		return nil, err
	}
	if _, obstacle := e.Capabilities(ctx); obstacle != nil {
		return nil, obstacle
	}
	return e, nil
}

// create takes the lease of a new sandbox.
func (h *holder) create(ctx context.Context, id via.Sandbox) error {
	e, err := h.probedEngine(ctx, id.Engine)
	if err != nil {
		return err
	}
	record := state.Record{Provider: e.Name()}
	if hostfs.IsInMemory(h.opts.MemoryDir) {
		record.MemoryDir = h.opts.MemoryDir
	}
	lease, err := h.state.AcquireAs(ctx, id.ID, record)
	if err != nil {
		return err
	}
	_, err = h.hold(ctx, e, lease)
	return err
}

// salvage opens the files of a sandbox that has ended, and returns how many layers it has.
func (h *holder) salvage(ctx context.Context, id via.Sandbox) (layers int, _ error) {
	e, err := h.probedEngine(ctx, id.Engine)
	if err != nil {
		return 0, err
	}
	salvager, err := as[provider.Salvager](e.Provider)
	if err != nil {
		return 0, err
	}
	lease, err := h.takeOver(ctx, id.ID)
	if err != nil {
		return 0, err
	}
	s, err := h.hold(ctx, e, lease)
	if err != nil {
		return 0, err
	}
	if !layersNote.Exists(lease) {
		return 0, fmt.Errorf("%w: the far machine does not have the sandbox's files", provider.ErrNothingLeft)
	}
	layers, isWhole := layersNote.Read(lease)
	if !isWhole {
		return 0, errors.New("the far side's record of the sandbox's layers is damaged")
	}
	return layers, s.openRemains(ctx, salvager)
}

// hold makes a lease the session's. If it fails, it abandons the lease.
func (h *holder) hold(ctx context.Context, e *engine.Engine, lease *state.Lease) (*held, error) {
	s := newHeld(e, lease)
	if !h.held.CompareAndSwap(nil, s) {
		lease.Abandon()
		return nil, errors.New("the session has a sandbox already")
	}
	close(h.hasSandbox)
	if err := s.stopOnRequest(h.stopSocketOf(lease.ID)); err != nil {
		return nil, errors.Join(err, s.release(ctx, err))
	}
	return s, nil
}

func (h *holder) stopSocketOf(id string) string { return filepath.Join(h.state.DirOf(id), stopSocket) }

// takeOver has whichever holder has a lease give it up.
func (h *holder) takeOver(ctx context.Context, id string) (*state.Lease, error) {
	if !state.IsID(id) {
		return nil, fmt.Errorf("%.40q is not a sandbox's id", id)
	}
	for {
		if lease, err := h.state.TakeOver(id); lease != nil || err != nil {
			return lease, err
		}
		// This is repeated, since a holder that has only just taken the lease does not listen yet.
		if conn, err := localsock.Dial(ctx, h.stopSocketOf(id)); err == nil {
			stop := context.AfterFunc(ctx, func() { conn.Close() })
			_, _ = io.Copy(io.Discard, conn) // the holder hangs up when it has let go
			stop()
			conn.Close()
		} else if !wake.Sleep(ctx, 10*time.Millisecond) {
			return nil, context.Cause(ctx)
		}
	}
}

// end serves [via.CallEnd].
func (h *holder) end(ctx context.Context, end via.End) error {
	e, err := h.engine(end.Engine)
	if err != nil {
		return err
	}
	if s := h.held.Load(); s != nil && s.lease.ID == end.ID && !end.Keep {
		_ = layersNote.Remove(s.lease) // it would only make the end slower
	}
	lease, err := h.takeOver(ctx, end.ID)
	if err != nil {
		return err
	}
	if err := e.ReclaimLease(ctx, lease); err != nil {
		return err
	}
	if end.Keep && layersNote.Exists(lease) {
		defer lease.Abandon()
		return lease.RemoveMemory()
	}
	return lease.Remove()
}

// tidy deletes the leases whose near side has not come back in keepTime, and trims the cache.
func (h *holder) tidy(ctx context.Context) error {
	var failures []error
	for lease, err := range h.state.Abandoned() {
		if err == nil {
			err = h.tidyLease(ctx, lease)
		}
		failures = append(failures, err)
	}
	if cache.IsDue(h.state.Cache) {
		_, err := cache.Trim(ctx, h.state.Cache, h.opts.MaxCache)
		failures = append(failures, err, cache.SweepDrafts(h.state.Cache))
	}
	return errors.Join(failures...)
}

func (h *holder) tidyLease(ctx context.Context, lease *state.Lease) error {
	since, isKnown := abandonedNote.Read(lease)
	if !isKnown && layersNote.Exists(lease) {
		defer lease.Abandon()
		return errors.Join(lease.RemoveMemory(), abandonedNote.Write(lease, time.Now()))
	}
	if time.Since(since) < keepTime {
		lease.Abandon()
		return nil
	}
	if e := h.engines.Named(lease.Record.Provider); e != nil {
		return e.RemoveLease(ctx, lease)
	}
	return lease.Remove()
}

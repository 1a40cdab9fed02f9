package far

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"

	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/internal/sys/localsock"
	"github.com/sandbox/sandbox/provider"
)

// A held is a session's sandbox, from before its start until its lease is given up.
type held struct {
	engine *engine.Engine
	lease  *state.Lease
	// life ends, with the cause, when the sandbox is to be released.
	life context.Context
	end  context.CancelCauseFunc

	// started is closed once instance and hasDiskLimit are set.
	started      chan struct{}
	instance     provider.Instance
	hasDiskLimit bool
	// disks passes the path at which a starting engine wants its disk to the call that brings the disk.
	disks chan diskRequest

	// changing is held for each call that the contract lets run only by itself. The near side makes one at a time, but
	// does not wait for one that it has given up.
	changing sync.Mutex

	// mu is held by whoever starts, salvages or releases the sandbox, and guards the rest.
	mu       sync.Mutex
	remains  provider.Remains
	released bool
}

func newHeld(e *engine.Engine, lease *state.Lease) *held {
	s := &held{engine: e, lease: lease, started: make(chan struct{}), disks: make(chan diskRequest)}
	s.life, s.end = context.WithCancelCause(context.Background())
	return s
}

func (s *held) isReleased() bool { return s.life.Err() != nil }

// whileHeld runs work, whose context ends at a release, and makes the release wait for it.
func (s *held) whileHeld(ctx context.Context, work func(context.Context) error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isReleased() {
		return s.whyReleased()
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(s.life, cancel)()
	return work(ctx)
}

func (s *held) whyReleased() error {
	return fmt.Errorf("%w: %w", provider.ErrDead, context.Cause(s.life))
}

// stopOnRequest releases the sandbox at the first connection to a new socket at path.
func (s *held) stopOnRequest(path string) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil { // a lease that is unknown here has no directory
		return err
	}
	listener, err := localsock.Listen("unix", path)
	if err != nil {
		return err
	}
	go func() {
		defer listener.Close()
		if conn, err := localsock.Accept(listener); err == nil {
			defer conn.Close()
			_ = s.release(context.Background(), errors.New("the sandbox was closed")) // the asker reclaims the lease again
		}
	}()
	return nil
}

// release ends the sandbox, and abandons its lease with its files.
func (s *held) release(ctx context.Context, cause error) error {
	s.end(cause)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.released {
		return nil
	}
	s.released = true
	defer s.lease.Abandon()
	var closeErr error
	if s.instance != nil {
		closeErr = s.instance.Close()
	} else if s.remains != nil {
		closeErr = s.remains.Close()
	}
	return errors.Join(closeErr, s.lease.RemoveMemory(), s.engine.ReclaimLease(ctx, s.lease))
}

// openRemains makes what the sandbox left the source of [via.CallChanges].
func (s *held) openRemains(ctx context.Context, salvager provider.Salvager) error {
	return s.whileHeld(ctx, func(ctx context.Context) error {
		if err := s.engine.Reclaim(ctx, s.lease.Dirs); err != nil {
			return err
		}
		remains, err := salvager.Salvage(ctx, s.lease.ID, s.lease.Dirs)
		if err == nil {
			s.remains = remains
		}
		return err
	})
}

// serve serves a call that needs a sandbox, which need not run.
func (s *held) serve(ctx context.Context, name string, c wire.Call) error {
	switch name {
	case via.CallFindTree:
		return wire.Answer(ctx, c, func(t via.Tree) (string, error) { return findTree(ctx, s.lease.Dirs, t) })
	case via.CallPutTree:
		return wire.Answer(ctx, c, func(t via.Tree) (string, error) {
			return putTree(ctx, s.lease.Dirs, t, s.chunks(ctx, c))
		})
	case via.CallPutMemory:
		return acknowledge(ctx, c, func(via.None) error { return s.receiveMemory(ctx, c) })
	case via.CallPutDisk:
		return acknowledge(ctx, c, func(via.None) error { return s.receiveDisk(ctx, c) })
	case via.CallRun:
		return s.run(ctx, c)
	}
	select {
	case <-s.started:
		return s.serveRunning(ctx, name, c)
	default:
	}
	return s.whileHeld(ctx, func(ctx context.Context) error {
		if name != via.CallChanges || s.remains == nil {
			return fmt.Errorf("%w: the call %.40q, while the sandbox does not run", errors.ErrUnsupported, name)
		}
		return sendChanges(ctx, c, s.remains.Changes)
	})
}

// chunks reads the bytes that follow a call's arguments.
func (s *held) chunks(ctx context.Context, c wire.Call) io.Reader {
	return via.ReceiveChunks(ctx, c, chunkStore(filepath.Join(s.lease.Dirs.Cache, chunksDir)))
}

// sendChanges serves [via.CallChanges].
func sendChanges(
	ctx context.Context, c wire.Call, changes func(context.Context, map[int]provider.TreeWriter) error,
) error {
	var layer int
	if err := c.Recv(ctx, &layer); err != nil {
		return err
	}
	return tree.Encode(c.Writer(ctx), func(w provider.TreeWriter) error {
		return changes(ctx, map[int]provider.TreeWriter{layer: w})
	})
}

package pager

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// idleWait is how long the pager waits for a fault before it looks at whether to fill.
	idleWait = 10 * time.Millisecond
	// retryWait is how long it waits for the event of a removal that is under way.
	retryWait = time.Millisecond
	// eventsPerPage bounds the work that a monitor can cause outside its cgroup. A page is faulted in and removed only a
	// few times while a machine is being filled.
	eventsPerPage = 16
	// maxFaults is far more than a monitor has threads, or KVM faults in progress.
	maxFaults = 1 << 16
)

var errFlood = errors.New("the monitor sent too many events about its memory, or one of an unknown kind")

// A server is the state of a pager's goroutine.
type server struct {
	*Pager
	*memory
	// faults are the addresses at which threads wait.
	faults []uint64
	// allowance is how many more events, or removed pages, the monitor may cause.
	allowance int64
}

// run returns nil once the machine has all its memory. Faults always come before the fill.
func (s *server) run(ctx context.Context) error {
	for s.toFill.Load() == 0 {
		if err := s.serveFaults(ctx, idleWait); err != nil {
			return err
		}
	}
	end := uint64(s.toFill.Load())
	for _, r := range s.regions {
		for within := uint64(0); within < r.Size && r.Offset+within < end; within += blockSize {
			if err := s.fillBlock(ctx, r, within); err != nil {
				return err
			}
		}
	}
	return s.release(ctx)
}

// fillBlock loads a block that the guest may not have asked for.
func (s *server) fillBlock(ctx context.Context, r region, within uint64) error {
	for wait := time.Duration(0); ; wait = retryWait {
		if err := s.serveFaults(ctx, wait); err != nil {
			return err
		}
		_, err := s.load(r, within)
		if errors.As(err, new(readError)) {
			return s.windDown(ctx, err)
		}
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
	}
}

// windDown reports a failed read that no thread waits for. It goes on serving, for the guest to write out its files.
func (s *server) windDown(ctx context.Context, cause error) error {
	s.fail(cause)
	for {
		if err := s.serveFaults(ctx, idleWait); err != nil {
			return err
		}
	}
}

// serveFaults reads events, for which it waits up to wait, and returns once no thread is known to be waiting.
func (s *server) serveFaults(ctx context.Context, wait time.Duration) error {
	for ; ; wait = retryWait {
		if err := s.readEvents(ctx, wait); err != nil {
			return err
		}
		if err := s.resolveFaults(); !errors.Is(err, unix.EAGAIN) {
			return err
		}
	}
}

func (s *server) resolveFaults() error {
	for ; len(s.faults) > 0; s.faults = s.faults[1:] {
		pages, err := s.resolve(s.faults[0])
		s.demanded.Add(pages)
		if err != nil {
			return err
		}
	}
	return nil
}

// readEvents notes removals at once, and adds faults to s.faults.
func (s *server) readEvents(ctx context.Context, wait time.Duration) error {
	events, err := s.fd.events(wait)
	if err != nil {
		return err
	}
	for _, e := range events {
		s.allowance--
		switch e.kind {
		case eventFault:
			s.faults = append(s.faults, e.start)
		case eventRemove:
			s.allowance -= int64(s.remove(e.start, e.end) / pageSize)
		default:
			return errFlood
		}
	}
	if s.allowance < 0 || len(s.faults) > maxFaults {
		return errFlood
	}
	return ctx.Err()
}

// release leaves the machine with ordinary memory. The monitor keeps its userfaultfd open, so to close ours would not.
func (s *server) release(ctx context.Context) error {
	for _, r := range s.regions {
		if err := s.fd.unregister(r.Address, r.Size); err != nil {
			return err
		}
	}
	// A removal that had begun would wait for ever for its event to be read. While there is one, any request gives EAGAIN.
	for errors.Is(s.fd.zeroIfAbsent(s.regions[0].Address), unix.EAGAIN) {
		if err := s.readEvents(ctx, retryWait); err != nil {
			return err
		}
	}
	return nil
}

package pager

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// A Pager serves one machine its memory.
type Pager struct {
	// toFill is zero until Fill is called.
	toFill   atomic.Int64
	demanded atomic.Int64

	cancel context.CancelFunc
	// outcome ends when the machine has all its memory, with the cause errComplete, or when it never will.
	outcome context.Context
	fail    context.CancelCauseFunc
	stopped chan struct{}
}

var errComplete = errors.New("the machine has all its memory")

// Start serves image to the monitor that connects to listener. It serves only faults until [Pager.Fill]. It calls
// closeImage when it stops or is closed, and that must fail a read that is waiting.
func Start(listener *net.UnixListener, image *io.SectionReader, closeImage func()) *Pager {
	ctx, cancel := context.WithCancel(context.Background())
	context.AfterFunc(ctx, closeImage)
	p := &Pager{cancel: cancel, stopped: make(chan struct{})}
	p.outcome, p.fail = context.WithCancelCause(context.Background())
	go func() {
		defer close(p.stopped)
		defer cancel()
		p.fail(cmp.Or(p.serve(ctx, listener, image), errComplete))
	}()
	return p
}

func (p *Pager) serve(ctx context.Context, listener *net.UnixListener, image *io.SectionReader) error {
	size := uint64(image.Size())
	fd, regions, err := accept(ctx, listener, size)
	if err != nil {
		return err
	}
	defer unix.Close(int(fd))
	stop, err := interruptOnCancel(ctx, fd)
	if err != nil {
		return err
	}
	defer stop()
	s := server{Pager: p, memory: newMemory(fd, regions, image), allowance: int64(size / pageSize * eventsPerPage)}
	return s.run(ctx)
}

// interruptOnCancel makes a read of fd by this goroutine return when ctx ends, until stop is called. A monitor can make
// fd block just before a read, and neither its own end nor a close would then wake the reader. So /dev/null takes the
// place of fd, and a signal that Go ignores has the kernel start the read again.
func interruptOnCancel(ctx context.Context, fd userfault) (stop func(), _ error) {
	null, err := os.Open(os.DevNull)
	if err != nil {
		return nil, err
	}
	runtime.LockOSThread()
	thread := unix.Gettid()
	var interrupting sync.WaitGroup
	interrupting.Add(1)
	prevent := context.AfterFunc(ctx, func() {
		defer interrupting.Done()
		// Neither can fail, since the descriptors and the thread last until stop.
		_ = unix.Dup3(int(null.Fd()), int(fd), unix.O_CLOEXEC)
		_ = unix.Tgkill(os.Getpid(), thread, unix.SIGURG)
	})
	return func() {
		if !prevent() {
			interrupting.Wait()
		}
		runtime.UnlockOSThread()
		null.Close()
	}, nil
}

// Fill has the pager go on to the pages that the guest has not asked for, in the first size bytes of the image. The
// caller must know that the rest is zeros, and size must be positive.
func (p *Pager) Fill(size int64) { p.toFill.Store(size) }

// Demanded returns how many pages have been read because the guest was waiting.
func (p *Pager) Demanded() int64 { return p.demanded.Load() }

// Done is closed once the machine has all its memory, or never will.
func (p *Pager) Done() <-chan struct{} { return p.outcome.Done() }

// Stopped is closed once faults are no longer served. That is later than Done only if a read has failed that the guest
// was not waiting for. After an error the monitor must then be killed, since it would hang.
func (p *Pager) Stopped() <-chan struct{} { return p.stopped }

// Err says why the machine will never have all its memory, or is nil.
func (p *Pager) Err() error {
	if err := context.Cause(p.outcome); !errors.Is(err, errComplete) {
		return err
	}
	return nil
}

// IsReadError reports whether err, from [Pager.Err], came from the image. Any other may be only a symptom of the
// monitor's end.
func IsReadError(err error) bool { return errors.As(err, new(readError)) }

// Close stops the pager, and waits for that. It must be called only once the monitor has ended or needs nothing more.
func (p *Pager) Close() {
	p.fail(net.ErrClosed) // first, so that what closing makes fail is not taken for the cause
	p.cancel()
	<-p.stopped
}

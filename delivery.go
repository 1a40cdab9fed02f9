package sandbox

import (
	"context"
	"errors"
	"io"
	"time"
)

const (
	// maxStall is how long one write may take once the command has been killed or its sandbox has ended.
	maxStall = 2 * time.Second
	// cancelGrace is how long all writes together may take once the caller has stopped waiting.
	cancelGrace = 250 * time.Millisecond
)

// errStalled is a write that was given up on. It may still be in progress.
var errStalled = errors.New("the writer has stalled")

// A delivery writes a command's output to the caller's writers, which may block for ever.
// While the command runs, it waits for them. Only one goroutine calls write.
type delivery struct {
	// ended is done once the command has been killed or its sandbox has ended.
	ended context.Context
	end   context.CancelFunc
	// cancelled is done once the caller has stopped waiting for the command.
	cancelled context.Context
	cancel    context.CancelFunc

	graceLeft  time.Duration
	hasStalled bool
	// buffer holds the data being written, since a stalled write outlasts the event that it came in.
	buffer  []byte
	written chan error
}

func newDelivery(sandboxLifetime context.Context) *delivery {
	d := &delivery{graceLeft: cancelGrace, written: make(chan error, 1)}
	d.ended, d.end = context.WithCancel(sandboxLifetime)
	d.cancelled, d.cancel = context.WithCancel(context.Background())
	return d
}

// write returns errStalled if it gives up on w, and from then on writes nothing more.
func (d *delivery) write(w io.Writer, data []byte) error {
	if _, isCapture := w.(*capture); isCapture {
		_, err := w.Write(data)
		return err
	}
	if d.hasStalled {
		return errStalled
	}
	d.buffer = append(d.buffer[:0], data...)
	go func() {
		_, err := w.Write(d.buffer)
		d.written <- err
	}()

	var stalled <-chan time.Time
	ended := d.ended.Done()
	for {
		select {
		case err := <-d.written:
			return err
		case <-ended:
			ended, stalled = nil, time.After(maxStall)
		case <-stalled:
			d.hasStalled = true
			return errStalled
		case <-d.cancelled.Done():
			return d.awaitWithinGrace()
		}
	}
}

func (d *delivery) awaitWithinGrace() error {
	began := time.Now()
	select {
	case err := <-d.written:
		d.graceLeft -= time.Since(began)
		return err
	case <-time.After(d.graceLeft):
		d.hasStalled = true
		return errStalled
	}
}

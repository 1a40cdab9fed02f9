package interpreter

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox"
)

const (
	// gracePeriod is how long a kernel has to obey an interrupt, or to read a piece of a request.
	gracePeriod = 4 * time.Second
	// finalGracePeriod follows gracePeriod with the callbacks off, in case they were what held the kernel up.
	finalGracePeriod = time.Second
	// requestPiece is the most of a request that is sent at once.
	requestPiece = 32 << 10
)

// A request is one line on a kernel's input. A "hello" is answered with "ready" once the
// kernel is idle. Only then is "run" sent, so a caller that gives up leaves no code behind.
type request struct {
	Op    string            `json:"op"`
	Token string            `json:"token,omitzero"`
	Code  string            `json:"code"`
	Env   map[string]string `json:"env,omitempty"`
}

// A kernelLostError says that the kernel has ended, or has misbehaved and must be killed.
type kernelLostError struct{ error }

// A chunk is one write to one of a kernel's outputs.
type chunk struct {
	stream *stream
	data   []byte
}

// An exchange is one call's traffic with a kernel. Only the caller's goroutine uses its fields, except for
// the channels, through which the output and the exit arrive.
type exchange struct {
	language Language
	// token marks the frames of this exchange.
	token          string
	process        *sandbox.Process
	stdout, stderr *stream
	// cell is nil unless the call has code to run.
	cell *cell

	chunks chan chunk
	// ended is closed by end, after which output is dropped.
	ended chan struct{}
	// exited gets the outcome of the goroutine in waiter, which waits for the process.
	exited chan error
	waiter sync.WaitGroup

	// interrupts has other calls' requests to interrupt the kernel. It is nil while a kernel is launched.
	interrupts <-chan chan<- error
	// admission is cancelled if another call restarts or closes the context under this call's cell.
	admission context.Context
	// interrupters are the calls that wait for the kernel to be idle.
	interrupters []chan<- error
	// overdue fires at the end of a grace period, and is nil outside one. deadline is the end of the first period.
	overdue        <-chan time.Time
	deadline       time.Time
	isInFinalGrace bool
}

func newExchange(language Language) *exchange {
	x := &exchange{
		language: language, token: rand.Text(), admission: context.Background(),
		chunks: make(chan chunk), ended: make(chan struct{}), exited: make(chan error, 1),
	}
	marker := []byte("\x00" + x.token)
	x.stdout = &stream{marker: marker, onMessage: x.handleMessage}
	x.stderr = &stream{marker: marker, onMessage: x.handleMessage}
	return x
}

// withExchange attaches to the context's kernel and calls talk. If the kernel is lost meanwhile, withExchange
// starts another. The caller must hold the lock of q.
func (c *Context) withExchange(ctx context.Context, q *queue, talk func(*exchange) error) (err error) {
	k, err := findKernel(ctx, c.sb, c.info.ID)
	if err != nil {
		return err
	}
	if k.Language != c.info.Language || k.User != c.user { // the gate was told this language and user
		return fmt.Errorf("%w: the context was closed, and another has its name", sandbox.ErrNotFound)
	}
	q.current.Store(&k.settings)
	x := newExchange(k.Language)
	p, err := k.attach(ctx, outputWriter{x, x.stdout}, outputWriter{x, x.stderr})
	if err != nil {
		return err
	}
	defer func() { x.answerInterrupters(err) }()
	x.interrupts = q.interrupts
	func() {
		defer x.end() // even if a callback panics
		x.begin(ctx, p)
		err = talk(x)
	}()
	if _, isLost := errors.AsType[kernelLostError](err); !isLost {
		return err
	}
	if failure := k.replace(ctx); failure != nil {
		return fmt.Errorf("%w, and no other could take its place: %w", err, failure)
	}
	return fmt.Errorf("%w: %w", ErrRestarted, err)
}

// An outputWriter passes one of a kernel's outputs to the goroutine of its exchange.
type outputWriter struct {
	exchange *exchange
	stream   *stream
}

// Write never fails, since that would kill the kernel.
func (w outputWriter) Write(data []byte) (int, error) {
	select {
	case w.exchange.chunks <- chunk{w.stream, bytes.Clone(data)}:
	case <-w.exchange.ended:
	}
	return len(data), nil
}

// begin starts to wait for the exit of p, and greets the kernel.
func (x *exchange) begin(ctx context.Context, p *sandbox.Process) {
	x.process = p
	x.waiter.Go(func() {
		result, err := p.Wait(context.WithoutCancel(ctx))
		if err == nil {
			err = kernelLostError{describeExit(result.Exit)}
		}
		x.exited <- err
	})
	x.send(ctx, request{Op: "hello", Token: x.token})
}

// describeExit returns an error that says how a kernel ended.
func describeExit(exit sandbox.Exit) error {
	switch {
	case exit.OutOfMemory:
		return errors.New("the kernel ran out of memory")
	case exit.Signal != 0:
		return fmt.Errorf("the kernel was killed by %v", exit.Signal)
	}
	return fmt.Errorf("the kernel exited with status %d", exit.ExitCode)
}

// end detaches from the kernel, which goes on running.
func (x *exchange) end() {
	close(x.ended)
	x.process.Detach()
	x.waiter.Wait()
}

// send writes a request to the kernel's input. A failure only starts the grace period, so that await
// reports either the kernel's exit, which says more, or that the kernel is overdue.
func (x *exchange) send(ctx context.Context, r request) {
	line, _ := json.Marshal(r) // strings always encode
	// The first newline ends whatever part of a request was sent before a pause.
	for piece := range slices.Chunk(fmt.Appendf(nil, "\n%s\n", line), requestPiece) {
		sending, cancel := context.WithTimeout(context.WithoutCancel(ctx), gracePeriod)
		err := x.process.Input(sending, piece)
		cancel()
		if err != nil {
			x.startGracePeriod()
			return
		}
		// A kernel that takes each piece just in time must not hold a caller who has given up.
		if len(piece) == requestPiece && (ctx.Err() != nil || x.admission.Err() != nil) {
			x.startGracePeriod()
			if x.isOverdue() {
				return
			}
		}
	}
}

// startGracePeriod gives the kernel gracePeriod to become idle, unless a grace period has begun already.
func (x *exchange) startGracePeriod() {
	if x.overdue == nil {
		x.overdue = time.After(gracePeriod)
		x.deadline = time.Now().Add(gracePeriod)
	}
}

// isOverdue reports whether the first grace period is over. It reads the clock, since one chunk may lead to
// many callbacks before await looks at the overdue channel.
func (x *exchange) isOverdue() bool { return x.overdue != nil && time.Now().After(x.deadline) }

// interrupt asks the kernel to stop the running cell, and starts the grace period.
func (x *exchange) interrupt(ctx context.Context) {
	x.startGracePeriod()
	if runtimes[x.language.host()].takesSIGINT {
		signalling, cancel := context.WithTimeout(context.WithoutCancel(ctx), gracePeriod)
		defer cancel()
		_ = x.process.Signal(signalling, sandbox.SIGINT) // await reports a failure, as for send
	}
	x.send(ctx, request{Op: "interrupt"})
}

func (x *exchange) isReady() bool { return x.stdout.ready && x.stderr.ready }

func (x *exchange) isDone() bool { return x.stdout.done && x.stderr.done }

// await handles the kernel's output, and other calls' interrupts, until isIdle reports true.
func (x *exchange) await(ctx context.Context, isIdle func() bool) error {
	for !isIdle() {
		select {
		case c := <-x.chunks:
			if err := c.stream.feed(c.data); err != nil {
				return kernelLostError{err}
			}
		case stopped := <-x.interrupts:
			x.interrupters = append(x.interrupters, stopped)
			x.interrupt(ctx)
		case <-x.overdue:
			if x.isInFinalGrace {
				waited := gracePeriod + finalGracePeriod
				return kernelLostError{fmt.Errorf("the kernel did not stop or answer within %v", waited)}
			}
			x.isInFinalGrace = true
			x.overdue = time.After(finalGracePeriod)
		case err := <-x.exited:
			return err
		case <-x.admission.Done():
			return context.Cause(x.admission)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	x.overdue = nil
	x.isInFinalGrace = false
	x.answerInterrupters(nil)
	return nil
}

// answerInterrupters gives err to each call that waits for its interrupt to take effect.
func (x *exchange) answerInterrupters(err error) {
	for _, stopped := range x.interrupters {
		stopped <- err
	}
	x.interrupters = nil
}

// handleMessage acts on a message from the kernel: a word, and then perhaps a space and some JSON.
func (x *exchange) handleMessage(from *stream, message []byte) error {
	kind, body, _ := bytes.Cut(message, []byte(" "))
	switch {
	case string(kind) == "ready":
		from.ready = true
	case x.cell == nil || !from.ready:
		return fmt.Errorf("%w: %.20q came with no cell", errProtocol, kind)
	case string(kind) == "done":
		from.done = true
	default:
		if err := x.cell.record(string(kind), body); err != nil {
			return fmt.Errorf("%w: %.20q: %.200s", errProtocol, kind, err.Error())
		}
	}
	return nil
}

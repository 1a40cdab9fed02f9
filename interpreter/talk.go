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
	// grace is how long a kernel has to heed an interrupt, or to take a piece of a request.
	grace = 4 * time.Second
	// lastChance follows it, with the callbacks off, in case they were what held the kernel up.
	lastChance   = time.Second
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

// A lostKernel is one that has ended, or has to.
type lostKernel struct{ error }

type chunk struct {
	of   *stream
	data []byte
}

// A talk is one call's exchange with a kernel. All but its writers belong to the caller's goroutine.
type talk struct {
	language       Language
	token          string
	process        *sandbox.Process
	stdout, stderr *stream
	// cell is nil unless the call has code to run.
	cell *cell

	chunks chan chunk
	over   chan struct{}
	exited chan error
	waiter sync.WaitGroup

	// These two are nil unless the call can be disturbed by others.
	interrupts <-chan chan<- error
	ticket     context.Context
	// interrupters wait for the kernel to be idle, which it must be by overdue.
	interrupters []chan<- error
	overdue      <-chan time.Time
	due          time.Time
	isLastChance bool
}

func newTalk(language Language) *talk {
	t := &talk{
		language: language, token: rand.Text(), ticket: context.Background(),
		chunks: make(chan chunk), over: make(chan struct{}), exited: make(chan error, 1),
	}
	marker := []byte("\x00" + t.token)
	t.stdout, t.stderr = &stream{marker: marker, onMessage: t.hear}, &stream{marker: marker, onMessage: t.hear}
	return t
}

// converse is for the call that has the turn. If the kernel is lost, it starts another.
func (c *Context) converse(ctx context.Context, q *queue, speak func(*talk) error) (err error) {
	k, err := findKernel(ctx, c.sb, c.info.ID)
	if err != nil {
		return err
	}
	if k.Language != c.info.Language || k.User != c.user { // which is what the gate was told
		return fmt.Errorf("it was closed, and another has its name: %w", sandbox.ErrNotFound)
	}
	q.current.Store(&k.settings)
	t := newTalk(k.Language)
	p, err := k.attach(ctx, tap{t, t.stdout}, tap{t, t.stderr})
	if err != nil {
		return err
	}
	defer func() { t.answerInterrupters(err) }()
	t.interrupts = q.interrupts
	func() {
		defer t.end() // even if a callback panics
		t.begin(ctx, p)
		err = speak(t)
	}()
	if _, isLost := errors.AsType[lostKernel](err); !isLost {
		return err
	}
	failure := k.kill(context.WithoutCancel(ctx))
	if failure == nil {
		failure = k.relaunch(ctx)
	}
	if failure != nil {
		return fmt.Errorf("%w, and no other could take its place: %w", err, failure)
	}
	return fmt.Errorf("%w; %w", err, ErrRestarted)
}

// A tap passes one of a kernel's outputs to its talk.
type tap struct {
	talk *talk
	of   *stream
}

// Write never fails, since that would kill the kernel.
func (w tap) Write(data []byte) (int, error) {
	select {
	case w.talk.chunks <- chunk{w.of, bytes.Clone(data)}:
	case <-w.talk.over:
	}
	return len(data), nil
}

func (t *talk) begin(ctx context.Context, p *sandbox.Process) {
	t.process = p
	t.waiter.Go(func() {
		result, err := p.Wait(context.WithoutCancel(ctx))
		if err == nil {
			err = lostKernel{describeExit(result.Exit)}
		}
		t.exited <- err
	})
	t.send(ctx, request{Op: "hello", Token: t.token})
}

func describeExit(exit sandbox.Exit) error {
	switch {
	case exit.OutOfMemory:
		return errors.New("the kernel ran out of memory")
	case exit.Signal != 0:
		return fmt.Errorf("the kernel was killed by %v", exit.Signal)
	}
	return fmt.Errorf("the kernel exited with status %d", exit.ExitCode)
}

func (t *talk) end() {
	close(t.over)
	t.process.Detach()
	t.waiter.Wait()
}

// send leaves a failure for await to find: the kernel's exit says more, or else it is overdue.
func (t *talk) send(ctx context.Context, r request) {
	line, _ := json.Marshal(r) // strings always encode
	// The first newline ends whatever part of a request was sent before a pause.
	for piece := range slices.Chunk(fmt.Appendf(nil, "\n%s\n", line), requestPiece) {
		sending, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
		err := t.process.Input(sending, piece)
		cancel()
		if err != nil {
			t.hurry()
			return
		}
		// A kernel that takes each piece just in time must not hold a caller who has given up.
		if len(piece) == requestPiece && (ctx.Err() != nil || t.ticket.Err() != nil) {
			if t.hurry(); t.isLate() {
				return
			}
		}
	}
}

func (t *talk) hurry() {
	if t.overdue == nil {
		t.overdue, t.due = time.After(grace), time.Now().Add(grace)
	}
}

// isLate goes by the clock, since one chunk may call back many times before overdue is read.
func (t *talk) isLate() bool { return t.overdue != nil && time.Now().After(t.due) }

func (t *talk) interrupt(ctx context.Context) {
	t.hurry()
	if runtimes[t.language].takesSIGINT {
		signalling, cancel := context.WithTimeout(context.WithoutCancel(ctx), grace)
		defer cancel()
		_ = t.process.Signal(signalling, sandbox.SIGINT) // as in send
	}
	t.send(ctx, request{Op: "interrupt"})
}

func (t *talk) isReady() bool { return t.stdout.ready && t.stderr.ready }
func (t *talk) isDone() bool  { return t.stdout.done && t.stderr.done }

// await handles the kernel's output until it is idle, as isIdle sees it.
func (t *talk) await(ctx context.Context, isIdle func() bool) error {
	for !isIdle() {
		select {
		case c := <-t.chunks:
			if err := c.of.feed(c.data); err != nil {
				return lostKernel{err}
			}
		case stopped := <-t.interrupts:
			t.interrupters = append(t.interrupters, stopped)
			t.interrupt(ctx)
		case <-t.overdue:
			if t.isLastChance {
				return lostKernel{fmt.Errorf("the kernel did not stop or answer within %v", grace+lastChance)}
			}
			t.isLastChance, t.overdue = true, time.After(lastChance)
		case err := <-t.exited:
			return err
		case <-t.ticket.Done():
			return context.Cause(t.ticket)
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	t.overdue, t.isLastChance = nil, false
	t.answerInterrupters(nil)
	return nil
}

func (t *talk) answerInterrupters(err error) {
	for _, stopped := range t.interrupters {
		stopped <- err
	}
	t.interrupters = nil
}

// hear takes a message, which is a word and then perhaps a space and some JSON.
func (t *talk) hear(from *stream, message []byte) error {
	kind, body, _ := bytes.Cut(message, []byte(" "))
	switch {
	case string(kind) == "ready":
		from.ready = true
	case t.cell == nil || !from.ready:
		return fmt.Errorf("%w: %.20q came with no cell", errProtocol, kind)
	case string(kind) == "done":
		from.done = true
	default:
		if err := t.cell.record(string(kind), body); err != nil {
			return fmt.Errorf("%w: %.20q: %.200s", errProtocol, kind, err.Error())
		}
	}
	return nil
}

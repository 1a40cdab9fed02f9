package interpreter

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/sandbox/sandbox"
)

const (
	maxCode = 512 << 10
	// maxArgument is a little under what Linux allows for one argument.
	maxArgument = 120 << 10
)

// RunOptions are for one cell.
type RunOptions struct {
	// Env is added to the context's while the cell runs.
	Env map[string]string
	// OnOutput and OnResult get everything as it comes, even what the [Execution] has no
	// room for. They are called on the caller's goroutine, and the cell waits while they
	// are slow, unless it is overdue after an interrupt: then they get no more. They must
	// not wait for another call on this context.
	OnOutput func(Output)
	OnResult func(Result)
	// Timeout, if set, is when the cell is interrupted. It does not count the wait behind other calls.
	Timeout time.Duration
}

// Run runs one cell, after those that were asked for before it. An exception is in the
// Execution, and is not an error.
//
// If ctx ends or the timeout passes, the cell is interrupted and the variables are kept.
// The Execution so far then comes with ctx's error, or [context.DeadlineExceeded]. If the
// cell goes on regardless, or its kernel dies, the error matches [ErrRestarted].
func (c *Context) Run(ctx context.Context, code string, opts RunOptions) (_ Execution, err error) {
	defer c.wrapError(&err)
	if err := checkCell(code, opts); err != nil {
		return Execution{}, err
	}
	q := joinQueue(c.sb, c.info.ID)
	defer q.leave()
	admission := q.admission()
	if err := c.announceCell(ctx, code, opts.Env); err != nil {
		return Execution{}, err
	}
	if err := q.lock(ctx); err != nil {
		return Execution{}, err
	}
	defer q.unlock()
	if err := context.Cause(admission); err != nil {
		return Execution{}, err
	}
	cell := &cell{code: code, opts: opts}
	err = c.withExchange(ctx, q, func(x *exchange) error {
		x.admission = admission
		return x.run(ctx, cell)
	})
	return cell.finish(), err
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.Contains(s, "\x00") }

// checkCell refuses code or options that cannot be sent to a kernel.
func checkCell(code string, opts RunOptions) error {
	switch {
	case len(code) > maxCode:
		return fmt.Errorf("%w: the cell has %d bytes, and may have %d; put data in a file",
			sandbox.ErrLimit, len(code), maxCode)
	case !isText(code):
		return fmt.Errorf("%w code: a cell must be UTF-8 without NUL", sandbox.ErrInvalid)
	case opts.Timeout < 0:
		return fmt.Errorf("%w timeout: %v is negative", sandbox.ErrInvalid, opts.Timeout)
	}
	return checkEnv(opts.Env)
}

// announceCell runs `true` with the cell's code as its arguments. That puts the code through the sandbox's
// gate and into its log, which see a command's arguments but not its input. An image need not have `true`.
// The command runs as the context's user, since env can make it any program.
func (c *Context) announceCell(ctx context.Context, code string, env map[string]string) error {
	args := []string{"true", string(c.info.Language), c.info.ID}
	for len(code) > maxArgument {
		piece := truncateUTF8(code, maxArgument)
		args = append(args, piece)
		code = code[len(piece):]
	}
	_, err := c.sb.Exec(ctx, sandbox.Cmd{
		Args: append(args, code), Env: env, Dir: "/", User: c.user, MaxCapture: 1, Timeout: launchTimeout,
	})
	if errors.Is(err, sandbox.ErrCommandNotFound) && !errors.Is(err, sandbox.ErrRefused) {
		return nil
	}
	return err
}

// run waits until the kernel is idle, sends it the cell, and collects the output until the cell is done.
func (x *exchange) run(ctx context.Context, c *cell) error {
	if c.opts.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.opts.Timeout)
		defer cancel()
	}
	if err := x.awaitOrStop(ctx, x.isReady); err != nil {
		return fmt.Errorf("the cell did not start: %w", err)
	}
	x.cell = c
	c.isMuted = x.isOverdue
	x.stdout.onText = func(text []byte) { c.print(false, text) }
	x.stderr.onText = func(text []byte) { c.print(true, text) }
	x.send(ctx, request{Op: "run", Code: c.code, Env: c.opts.Env})
	return x.awaitOrStop(ctx, x.isDone)
}

// awaitOrStop is like await, but interrupts the kernel if ctx ends, so that the kernel is left idle.
func (x *exchange) awaitOrStop(ctx context.Context, isIdle func() bool) error {
	err := x.await(ctx, isIdle)
	if err == nil || !errors.Is(err, ctx.Err()) {
		return err
	}
	x.interrupt(ctx)
	if failure := x.await(context.WithoutCancel(ctx), isIdle); failure != nil {
		return fmt.Errorf("%w, and %w", err, failure)
	}
	return fmt.Errorf("what was running has been interrupted: %w", err)
}

package interpreter

import (
	"cmp"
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
	// maxArgument is a little under what Linux allows.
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
	defer c.explain(&err)
	if err := cmp.Or(checkCell(code, opts), checkEnv(opts.Env)); err != nil {
		return Execution{}, err
	}
	q := join(c.sb, c.info.ID)
	defer q.leave()
	ticket := q.ticket()
	if err := c.declare(ctx, code, opts.Env); err != nil {
		return Execution{}, err
	}
	if err := q.take(ctx); err != nil {
		return Execution{}, err
	}
	defer q.release()
	if err := context.Cause(ticket); err != nil {
		return Execution{}, err
	}
	cell := &cell{code: code, opts: opts}
	err = c.converse(ctx, q, func(t *talk) error {
		t.ticket = ticket
		return t.run(ctx, cell)
	})
	return cell.finish(), err
}

func isText(s string) bool { return utf8.ValidString(s) && !strings.Contains(s, "\x00") }

func checkCell(code string, opts RunOptions) error {
	switch {
	case len(code) > maxCode:
		return fmt.Errorf("%w: the cell has %d bytes, and may have %d; put data in a file", sandbox.ErrLimit, len(code), maxCode)
	case !isText(code):
		return fmt.Errorf("%w code: it must be UTF-8 without NUL", sandbox.ErrInvalid)
	case opts.Timeout < 0:
		return fmt.Errorf("%w timeout: %v is negative", sandbox.ErrInvalid, opts.Timeout)
	}
	return nil
}

// declare puts a cell through the sandbox's gate and into its log, which see a command's
// arguments but not its input. The command does nothing, so an image need not have it.
// It runs as the context's user, since env can make it any program.
func (c *Context) declare(ctx context.Context, code string, env map[string]string) error {
	args := []string{"true", string(c.info.Language), c.info.ID}
	for len(code) > maxArgument {
		piece := wholeRunes(code, maxArgument)
		args, code = append(args, piece), code[len(piece):]
	}
	_, err := c.sb.Exec(ctx, sandbox.Cmd{Args: append(args, code), Env: env, Dir: "/", User: c.user, MaxCapture: 1, Timeout: launchTimeout})
	if errors.Is(err, sandbox.ErrCommandNotFound) && !errors.Is(err, sandbox.ErrRefused) {
		return nil
	}
	return err
}

func (t *talk) run(ctx context.Context, c *cell) error {
	if c.opts.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, c.opts.Timeout)
		defer cancel()
	}
	if err := t.awaitOrStop(ctx, t.isReady); err != nil {
		return fmt.Errorf("the cell did not start: %w", err)
	}
	t.cell, c.isMuted = c, t.isLate
	t.stdout.onText = func(text []byte) { c.print(false, text) }
	t.stderr.onText = func(text []byte) { c.print(true, text) }
	t.send(ctx, request{Op: "run", Code: c.code, Env: c.opts.Env})
	return t.awaitOrStop(ctx, t.isDone)
}

// awaitOrStop leaves the kernel idle even if ctx ends.
func (t *talk) awaitOrStop(ctx context.Context, isIdle func() bool) error {
	err := t.await(ctx, isIdle)
	if err == nil || !errors.Is(err, ctx.Err()) {
		return err
	}
	t.interrupt(ctx)
	if failure := t.await(context.WithoutCancel(ctx), isIdle); failure != nil {
		return fmt.Errorf("%w, and %w", err, failure)
	}
	return fmt.Errorf("what was running has been interrupted: %w", err)
}

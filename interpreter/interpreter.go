// Package interpreter runs Python, JavaScript and other languages in a sandbox a cell at a time, as a
// notebook does: variables last, output is streamed, and plots and tables come back as data.
//
//	py, err := interpreter.Start(ctx, sb, interpreter.Options{Language: interpreter.Python})
//	...
//	run, err := py.Run(ctx, "6 * 7", interpreter.RunOptions{})
//	fmt.Println(run.Results[0].Text)
//
// A context is one process in the guest, called its kernel, which needs only the image's
// own python3 or node. So it lasts through whatever keeps the sandbox's memory.
package interpreter

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/sandbox/sandbox"
)

// ErrRestarted means that a context has lost its variables: its kernel died, ignored an
// interrupt or was restarted under a cell. The context can be used again at once.
var ErrRestarted = errors.New("interpreter: the kernel was restarted, and its variables are lost")

// Options describe a new context.
type Options struct {
	// Name is the context's id, of up to 128 letters, digits, dots, dashes and underscores. The
	// default is random.
	Name string
	// Language is Python by default.
	Language Language
	// Dir and User override the sandbox's, and Env is added to the sandbox's variables.
	Dir, User string
	Env       map[string]string
}

// Info describes a context.
type Info struct {
	ID       string   `json:"id"`
	Language Language `json:"language"`
	// Dir is the directory in which the context started.
	Dir string `json:"dir"`
}

// A Context is a set of variables in a guest. It is safe for concurrent use, and holds
// nothing between calls, so it may simply be dropped.
type Context struct {
	sb   sandbox.Sandbox
	info Info
	user string
}

// Start makes a context, and returns once it is ready. A name that is taken gives
// [sandbox.ErrExists], and an image without the language [sandbox.ErrCommandNotFound].
func Start(ctx context.Context, sb sandbox.Sandbox, opts Options) (_ *Context, err error) {
	s := settings{User: opts.User, Env: maps.Clone(opts.Env), Info: Info{
		ID:       cmp.Or(opts.Name, strings.ToLower(rand.Text())),
		Language: cmp.Or(opts.Language, Python),
		Dir:      path.Clean(opts.Dir),
	}}
	if !path.IsAbs(s.Dir) {
		s.Dir = path.Join(sb.Info().Dir, s.Dir)
	}
	if err := s.check(); err != nil {
		return nil, fmt.Errorf("interpreter: %w", err)
	}
	c := &Context{sb, s.Info, s.User}
	defer c.wrapError(&err)
	q := joinQueue(sb, s.ID)
	defer q.leave()
	// The first check spares a wait behind a long cell. The second, under the lock, settles a race with another Start.
	if err := c.checkNameIsFree(ctx); err != nil {
		return nil, err
	}
	if err := q.lock(ctx); err != nil {
		return nil, err
	}
	defer q.unlock()
	if err := c.checkNameIsFree(ctx); err != nil {
		return nil, err
	}
	if err := launch(ctx, sb, s); err != nil {
		return nil, err
	}
	return c, nil
}

// checkNameIsFree returns [sandbox.ErrExists] if a kernel has the context's id.
func (c *Context) checkNameIsFree(ctx context.Context) error {
	_, err := findKernel(ctx, c.sb, c.info.ID)
	switch {
	case err == nil:
		return sandbox.ErrExists
	case errors.Is(err, sandbox.ErrNotFound):
		return nil
	}
	return err
}

// List describes the contexts in a sandbox, by id, whichever process started them.
func List(ctx context.Context, sb sandbox.Sandbox) ([]Info, error) {
	found, err := listSettings(ctx, sb)
	var all []Info
	for _, id := range slices.Sorted(maps.Keys(found)) {
		all = append(all, found[id].Info)
	}
	return all, err
}

// listSettings returns the settings of each context in sb, by id.
func listSettings(ctx context.Context, sb sandbox.Sandbox) (map[string]settings, error) {
	found := busyContexts(sb) // a context has no kernel for a moment while it is restarted
	kernels, err := listKernels(ctx, sb)
	if err != nil {
		return nil, fmt.Errorf("list interpreters: %w", err)
	}
	for id, k := range kernels {
		found[id] = k.settings
	}
	return found, nil
}

// Open returns a context that was started before, or [sandbox.ErrNotFound]. A context whose
// kernel has the version of a later release gives [errors.ErrUnsupported].
func Open(ctx context.Context, sb sandbox.Sandbox, id string) (*Context, error) {
	found, err := listSettings(ctx, sb)
	if err != nil {
		return nil, err
	}
	s, ok := found[id]
	if !ok {
		return nil, fmt.Errorf("%w: interpreter %.128q", sandbox.ErrNotFound, id)
	}
	if err := s.checkVersion(); err != nil {
		return nil, fmt.Errorf("interpreter %.128q: %w", id, err)
	}
	return &Context{sb, s.Info, s.User}, nil
}

// Info describes the context.
func (c *Context) Info() Info { return c.info }

// Interrupt stops the cell that is running, if there is one, and waits for that. The
// variables are kept, unless the cell goes on regardless: that gives [ErrRestarted].
func (c *Context) Interrupt(ctx context.Context) (err error) {
	defer c.wrapError(&err)
	q := joinQueue(c.sb, c.info.ID)
	defer q.leave()
	stopped := make(chan error, 1)
	select {
	case q.interrupts <- stopped: // the call that has the kernel will interrupt it
		select {
		case err := <-stopped:
			return err
		case <-ctx.Done():
			return ctx.Err()
		}
	case q.kernelLock <- struct{}{}:
		defer q.unlock()
	case <-ctx.Done():
		return ctx.Err()
	}
	// A cell from before a pause or a fork has no call waiting on it, so this call interrupts the kernel.
	return c.withExchange(ctx, q, func(x *exchange) error {
		x.interrupt(ctx)
		return x.await(ctx, x.isReady)
	})
}

// Restart ends the kernel and all that it started, and starts another with the same
// options. Cells that are running or waiting get [ErrRestarted].
func (c *Context) Restart(ctx context.Context) error {
	return c.preempt(ctx, ErrRestarted, func(q *queue, k kernel) error {
		q.current.Store(&k.settings)
		if err := k.kill(ctx); err != nil {
			return err
		}
		return k.relaunch(ctx)
	})
}

// Close ends the context and all that it started. Cells that are running or waiting get
// [sandbox.ErrNotFound], as later ones do. It may be called more than once.
func (c *Context) Close(ctx context.Context) error {
	closed := fmt.Errorf("%w: the context was closed", sandbox.ErrNotFound)
	err := c.preempt(ctx, closed, func(_ *queue, k kernel) error { return k.kill(ctx) })
	if errors.Is(err, sandbox.ErrNotFound) {
		return nil
	}
	return err
}

// preempt cancels the context's running and waiting cells with cause, and then calls act with the kernel locked.
func (c *Context) preempt(ctx context.Context, cause error, act func(*queue, kernel) error) (err error) {
	defer c.wrapError(&err)
	if err := ctx.Err(); err != nil {
		return err
	}
	q := joinQueue(c.sb, c.info.ID)
	defer q.leave()
	q.cancelCells(cause)
	if err := q.lock(ctx); err != nil {
		return err
	}
	defer q.unlock()
	k, err := findKernel(ctx, c.sb, c.info.ID)
	if err != nil {
		return err
	}
	return act(q, k)
}

// wrapError adds the context's id to *err, unless that is nil.
func (c *Context) wrapError(err *error) {
	if *err != nil {
		*err = fmt.Errorf("interpreter %s: %w", c.info.ID, *err)
	}
}

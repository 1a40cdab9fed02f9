package wire

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

// A listing may not take more of the host's memory than these allow.
const (
	maxListBytes = 128 << 20
	maxListItems = 1 << 20
)

// A Client is the host's end of the protocol.
type Client struct {
	Session *mux.Session
	// Lost returns the error for a call that failed because the session ended.
	Lost func() error
	// Kinds is set only if the other end is an [Extension].
	Kinds Kinds
	// Flushing tells a [DiskAgent] when to flush its disk.
	Flushing Flushing

	// mu guards toForget, which lists the processes that the agent is to forget. Every request carries the list, and
	// a process leaves the list once a call that named it has been answered.
	mu       sync.Mutex
	toForget []provider.ProcessID
}

// translate is the host's [call.translate]. An agent that violates the protocol loses its session.
func (c *Client) translate(err error) error {
	switch {
	case errors.Is(err, mux.ErrProtocol):
		c.Session.Fail(err)
	case errors.Is(err, mux.ErrTooManyStreams):
		return fmt.Errorf("%w: %d calls are in progress", provider.ErrLimit, mux.MaxStreams)
	case c.Session.Err() == nil:
		return err
	}
	return c.Lost()
}

// begin opens a call and sends its request. The caller must close the call.
func (c *Client) begin(ctx context.Context, req request) (*call, error) {
	if err := c.Flushing.update(ctx, c, req.Op); err != nil {
		return nil, err
	}
	open := c.Session.Open
	if req.Op.isUrgent() {
		open = c.Session.OpenUrgently
	}
	stream, err := open()
	if err != nil {
		return nil, c.translate(err)
	}
	c.mu.Lock()
	req.Forget = slices.Clone(c.toForget)
	c.mu.Unlock()
	begun := &call{Stream: stream, translate: c.translate, kinds: c.Kinds, forgotten: req.Forget}
	if err := begun.sendValue(ctx, req); err != nil {
		stream.Close()
		return nil, err
	}
	return begun, nil
}

// ask makes a call and takes its first answer, leaving the call open for more.
func (c *Client) ask(ctx context.Context, req request, answer any) (*call, error) {
	call, err := c.begin(ctx, req)
	if err != nil {
		return nil, err
	}
	if err := call.recvValue(ctx, answer); err != nil {
		call.Close()
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.toForget = slices.DeleteFunc(c.toForget, func(id provider.ProcessID) bool {
		return slices.Contains(call.forgotten, id)
	})
	return call, nil
}

// fetch makes a call that has one answer.
func (c *Client) fetch(ctx context.Context, req request, answer any) error {
	call, err := c.ask(ctx, req, answer)
	if err != nil {
		return err
	}
	call.Close()
	return nil
}

// do makes a call that has no result.
func (c *Client) do(ctx context.Context, req request) error { return c.fetch(ctx, req, &none{}) }

// send makes a call that has no result, and whose request is followed by what body sends.
func (c *Client) send(ctx context.Context, req request, body func(*call) error) error {
	call, err := c.begin(ctx, req)
	if err != nil {
		return err
	}
	defer call.Close()
	// An agent that stops early has left its reason in the stream.
	if err := body(call); err != nil && !errors.Is(err, mux.ErrReset) {
		return err
	}
	return call.recvValue(ctx, &none{})
}

// fetchList makes a call whose answer is a series of values, of about maxBytes in all at most.
func fetchList[T any](ctx context.Context, c *Client, req request, maxBytes int) ([]T, error) {
	call, err := c.begin(ctx, req)
	if err != nil {
		return nil, err
	}
	defer call.Close()
	var list []T
	for len(list) <= maxListItems && call.received <= maxBytes {
		var item T
		err := call.recvItem(ctx, &item)
		if errors.Is(err, io.EOF) {
			return list, nil
		}
		if err != nil {
			return nil, err
		}
		list = append(list, item)
	}
	return nil, fmt.Errorf("%w: the listing is too long", provider.ErrLimit)
}

// Setup prepares the guest for commands.
func (c *Client) Setup(ctx context.Context, setup Setup) (ids IDs, err error) {
	err = c.fetch(ctx, request{Op: opSetup, Setup: &setup}, &ids)
	return ids, err
}

// KillLargest asks the agent to kill the process that holds the most memory.
func (c *Client) KillLargest(ctx context.Context) error { return c.do(ctx, request{Op: opKillLargest}) }

// Limit tells the agent of new limits.
func (c *Client) Limit(ctx context.Context, limits provider.Limits) error {
	return c.do(ctx, request{Op: opLimit, Limits: &limits})
}

// Announce tells watchers in the guest that the host has changed names, which are relative to the bind. It needs
// version 2.
func (c *Client) Announce(ctx context.Context, bind string, names []string) error {
	return c.do(ctx, request{Op: opAnnounce, Target: bind, Names: names})
}

// DiskUsage asks how many bytes the guest's changes take.
func (c *Client) DiskUsage(ctx context.Context) (used int64, err error) {
	err = c.fetch(ctx, request{Op: opDisk}, &used)
	return max(0, used), err
}

// Usage asks a guest to measure itself.
func (c *Client) Usage(ctx context.Context) (usage provider.Usage, err error) {
	err = c.fetch(ctx, request{Op: opUsage}, &usage)
	return provider.Usage{CPU: max(0, usage.CPU), Memory: max(0, usage.Memory)}, err
}

package wire

import (
	"context"
	"io"
)

// opExtension is a call that no agent has. The request's Target names it.
const opExtension op = "extension"

// An Extension is a [Workload] that has calls of its own: a sandbox's owner, or the far side of a remote provider.
type Extension interface {
	// ServeExtension serves the call of that name. The caller reports an error to the client.
	ServeExtension(ctx context.Context, name string, c Call) error
	// Kinds are the errors that the two ends can tell apart, beside those that an agent may report.
	Kinds() Kinds
}

// Kinds holds errors by the names under which they travel. A guest must never get to name one, since a host acts on
// errors such as [provider.ErrDead].
type Kinds map[string]error

// A Call is one end of a call to an [Extension].
type Call struct{ call *call }

// Begin opens a call to an [Extension], and sends it args. The caller must close the call.
func (c *Client) Begin(ctx context.Context, name string, args any) (Call, error) {
	begun, err := c.begin(ctx, request{Op: opExtension, Target: name})
	if err != nil {
		return Call{}, err
	}
	if err := begun.sendValue(ctx, args); err != nil {
		begun.Close()
		return Call{}, err
	}
	return Call{begun}, nil
}

// Ask makes a call to an [Extension] that has one answer.
func (c *Client) Ask(ctx context.Context, name string, args, answer any) error {
	call, err := c.Begin(ctx, name, args)
	if err != nil {
		return err
	}
	defer call.Close()
	return call.Recv(ctx, answer)
}

// Answer is the counterpart of [Client.Ask]. It reads a call's arguments, and sends what serve returns for them.
func Answer[Args, Result any](ctx context.Context, c Call, serve func(Args) (Result, error)) error {
	var args Args
	if err := c.Recv(ctx, &args); err != nil {
		return err
	}
	result, err := serve(args)
	return c.call.answer(ctx, result, err)
}

// Report answers a call that has no result, at once.
func Report(ctx context.Context, c Call, err error) {
	if err := c.call.acknowledge(ctx, err); err != nil {
		c.call.sendFailure(ctx, err)
	}
}

// Send sends a value.
func (c Call) Send(ctx context.Context, value any) error { return c.call.sendValue(ctx, value) }

// Recv decodes a value that the other end must send, or returns the failure that it reported.
func (c Call) Recv(ctx context.Context, value any) error { return c.call.recvValue(ctx, value) }

// Reader reads what the other end writes to its [Call.Writer]. It reads no further than it is asked to.
func (c Call) Reader(ctx context.Context) io.Reader { return &dataReader{ctx: ctx, call: c.call} }

// Writer sends bytes.
func (c Call) Writer(ctx context.Context) io.Writer { return dataWriter{ctx, c.call} }

// Host returns the means to ask the client for what an agent asks its host for.
func (c Call) Host() Host { return sessionHost{c.call.Session()} }

// Close ends the call. What was sent is still delivered.
func (c Call) Close() { c.call.Close() }

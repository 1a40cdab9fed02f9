package wire

import (
	"context"
	"errors"
	"fmt"
	"io"

	"github.com/sandbox/sandbox/internal/proto/mux"
	"github.com/sandbox/sandbox/provider"
)

// A Workload is a guest's commands, files and ports.
type Workload interface {
	Processes() provider.Processes
	Files(ctx context.Context, user string) (provider.Files, error)
	Dial(ctx context.Context, port int) (HalfCloser, error)
}

// An Agent is the agent's implementation of the calls. The methods of [Client] describe them.
type Agent interface {
	Workload
	State
	Setup(setup Setup) (IDs, error)
	KillLargest() error
	Limit(limits provider.Limits) error
	Announce(ctx context.Context, bind string, names []string) error
	DiskUsage() (int64, error)
	Usage() (provider.Usage, error)
	OpenEgress(trust Trust, host Host) error
	Observe(report func(provider.Sighting)) (Watch, error)
}

// Serve answers the host's calls until conn fails. It refuses those of an [Agent] or an [Extension] unless guest is
// one.
func Serve(conn io.ReadWriter, guest Workload) error {
	var kinds Kinds
	if extension, ok := guest.(Extension); ok {
		kinds = extension.Kinds()
	}
	return mux.Serve(conn, Version, func(stream *mux.Stream) {
		ctx := stream.Context()
		c := plainCall(stream)
		c.kinds = kinds
		if err := serve(ctx, c, guest); err != nil {
			c.sendFailure(ctx, err)
		}
	})
}

// serve reads one request and serves it. The caller reports an error to the host.
func serve(ctx context.Context, c *call, guest Workload) error {
	var req request
	if err := c.recvValue(ctx, &req); err != nil {
		return err
	}
	for _, id := range req.Forget {
		_ = guest.Processes().Forget(ctx, id) // another call may have forgotten the process already
	}
	if extension, ok := guest.(Extension); ok && req.Op == opExtension {
		return extension.ServeExtension(ctx, req.Target, Call{c})
	}
	if agent, ok := guest.(Agent); ok {
		for _, serveSome := range []partServer{serveState, serveDisk, serveOutliving, serveMachine} {
			if handled, err := serveSome(ctx, c, agent, req); handled {
				return err
			}
		}
	}
	switch {
	case req.Op == opDial:
		return serveDial(ctx, c, guest, req.Port)
	case req.Path == "": // every call on files has a path
		return serveProcesses(ctx, c, guest.Processes(), req)
	}
	files, err := guest.Files(ctx, req.User)
	if err != nil {
		return err
	}
	return serveFiles(ctx, c, files, req)
}

// A partServer serves req if that is among its own calls.
type partServer func(ctx context.Context, c *call, guest Agent, req request) (handled bool, _ error)

// serveMachine serves the calls that set up, limit and measure the guest as a whole.
func serveMachine(ctx context.Context, c *call, guest Agent, req request) (handled bool, _ error) {
	switch {
	case req.Op == opSetup && req.Setup != nil:
		ids, err := guest.Setup(*req.Setup)
		return true, c.answer(ctx, ids, err)
	case req.Op == opEgress && req.Trust != nil:
		return true, c.acknowledge(ctx, guest.OpenEgress(*req.Trust, sessionHost{c.Session()}))
	case req.Op == opKillLargest:
		return true, c.acknowledge(ctx, guest.KillLargest())
	case req.Op == opLimit && req.Limits != nil:
		return true, c.acknowledge(ctx, guest.Limit(*req.Limits))
	case req.Op == opAnnounce:
		return true, c.acknowledge(ctx, guest.Announce(ctx, req.Target, req.Names))
	case req.Op == opDisk:
		used, err := guest.DiskUsage()
		return true, c.answer(ctx, used, err)
	case req.Op == opUsage:
		usage, err := guest.Usage()
		return true, c.answer(ctx, usage, err)
	case req.Op == opObserve:
		return true, serveObserve(ctx, c, guest)
	}
	return false, nil
}

func unknownOp(name op) error { return fmt.Errorf("%w: call %q", errors.ErrUnsupported, name) }

// answer sends a call's result, unless it failed.
func (c *call) answer(ctx context.Context, result any, err error) error {
	if err != nil {
		return err
	}
	return c.sendValue(ctx, result)
}

// acknowledge answers a call that has no result, unless the call failed.
func (c *call) acknowledge(ctx context.Context, err error) error { return c.answer(ctx, none{}, err) }

// sendList sends each item as a value, and then ends the stream.
func sendList[T any](ctx context.Context, c *call, list []T) error {
	for _, item := range list {
		if err := c.sendValue(ctx, item); err != nil {
			return err
		}
	}
	c.CloseSend()
	return nil
}

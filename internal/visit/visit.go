// Package visit is what a sandbox's owner and the other processes of its user have in common. The owner serves the
// agent's calls, in front of its gate, on a socket in the sandbox's lease. A process that connects there is a visitor.
// docs/protocol.md gives the calls.
package visit

import (
	"context"
	"net"

	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

// Socket is the name of the owner's socket in the lease's directory.
const Socket = "owner.sock"

// These are the calls that an owner has beside an agent's.
const (
	// Info answers with the sandbox's description in JSON.
	Info = "info"
	// Wait fails, with the cause, once the sandbox has been released. The visitor then hangs up.
	Wait = "wait"
	// Snapshot takes [SnapshotOptions], and answers with an id.
	Snapshot = "snapshot"
	// Usage answers with a [provider.Usage].
	Usage = "usage"
	// Link takes the name of a sandbox, on whose behalf the visitor dials from then on.
	Link = "link"
	// Stop saves and ends the sandbox.
	Stop = "stop"
)

// SnapshotOptions are those of package sandbox.
type SnapshotOptions struct {
	Dir                  string
	Exclude              []string
	Memory, EvenIfMarked bool
	Labels               map[string]string
}

// Kinds are the errors that an owner can report, beside those that an agent can.
var Kinds = wire.Kinds{
	"invalid": errs.ErrInvalid, "refused": errs.ErrRefused, "not-recorded": errs.ErrNotRecorded,
	"over-budget": errs.ErrOverBudget, "secret": errs.ErrSecret, "not-saved": errs.ErrNotSaved,
	"closed": errs.ErrClosed, "detached": errs.ErrDetached, "expired": errs.ErrExpired, "stopped": errs.ErrStopped,
	"dead": provider.ErrDead, "out-of-memory": provider.ErrOutOfMemory,
}

// NewInstance returns the owner behind client as a [provider.Instance] and a [provider.Dialer], which ends with life.
func NewInstance(client *wire.Client, life *lifecycle.Machine) provider.Instance {
	return instance{client, life}
}

type instance struct {
	client *wire.Client
	life   *lifecycle.Machine
}

func (instance) Info() provider.Info                { return provider.Info{} }
func (i instance) Processes() provider.Processes    { return i.client.Processes() }
func (i instance) Files(user string) provider.Files { return i.client.Files(user) }
func (i instance) Done() <-chan struct{}            { return i.life.Context().Done() }
func (i instance) Err() error                       { return i.life.Err() }

func (i instance) Dial(ctx context.Context, port int) (net.Conn, error) {
	return i.client.Dial(ctx, port)
}

func (i instance) Close() error {
	i.client.Session.Close()
	return nil
}

package sandbox

import (
	"context"
	"net"

	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/gate"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
)

// A Guest is a running sandbox's commands, files and ports. A [Sandbox] is one, and so is another process's
// [Connection] to it.
//
// Only this package implements it, so that it can gain methods.
type Guest interface {
	// Exec runs a command and waits for it to exit; children that it leaves in
	// the background live on. An exit status, a signal, a timeout and a lack of
	// memory are all results, not errors. If ctx ends first, the command and
	// all that it started are killed, and the result so far comes with ctx's error.
	Exec(ctx context.Context, cmd Cmd) (Result, error)
	// Start runs a command and does not wait. The context bounds the start only.
	Start(ctx context.Context, cmd Cmd) (*Process, error)
	// Processes lists the commands that are running, and those that exited
	// while nothing was attached.
	Processes(ctx context.Context) ([]ProcessInfo, error)
	// Attach joins a command that was started before. Its output is replayed
	// from the oldest that is still kept, which is about the last MiB.
	Attach(ctx context.Context, id ProcessID, opts AttachOptions) (*Process, error)

	// Shell returns a long-lived shell, which starts at its first call.
	Shell(opts ShellOptions) Shell

	// Files is the guest's filesystem, as the sandbox's user sees it.
	Files() Files

	// Dial connects to a TCP port on the guest's loopback interface.
	Dial(ctx context.Context, port int) (net.Conn, error)
	// WaitForPort returns once a port accepts connections.
	WaitForPort(ctx context.Context, port int) error
	// WaitForHealth returns once the image's HEALTHCHECK succeeds, or else with [ErrUnhealthy].
	WaitForHealth(ctx context.Context) error

	// Info describes the sandbox.
	Info() Info
	// Done is closed once the sandbox has ended and its resources are released.
	Done() <-chan struct{}
	// Err is nil while the sandbox lives. Then it wraps [ErrClosed] or [ErrDead].
	Err() error

	sealed()
}

// guest has the methods of a [Guest], other than Info.
type guest struct {
	core        *core
	description *description.Current
	life        *lifecycle.Machine
	gate        *gate.Gate
	// instance is set before anything but its start can reach the guest.
	instance provider.Instance
	// journal is nil in a Connection.
	journal commandJournal
}

// A commandJournal notes what another process must know of a guest's commands, in case their owner dies.
type commandJournal interface {
	WriteJournal() error
	RefreshTerms()
}

func (*guest) sealed() {}

func (g *guest) Done() <-chan struct{} { return g.life.Released() }

func (g *guest) Err() error { return g.life.Err() }

func (g *guest) actual() description.Actual { return g.description.Get().Actual }

// begin starts a caller's operation: it has a span, and keeps the sandbox from being idle until end is called.
func (g *guest) begin(ctx context.Context, operation string) (_ context.Context, end func(*error)) {
	d := g.description.Get()
	endUse := g.life.Use()
	ctx, endSpan := g.core.telemetry.Begin(ctx, operation, telemetry.Attributes(d.ID, d.Actual.Provider)...)
	return ctx, func(err *error) {
		endUse()
		endSpan(err)
	}
}

// require fails if the engine lacks a feature, or the sandbox has ended.
func (g *guest) require(feature Feature) error {
	if err := g.actual().Require(feature); err != nil {
		return err
	}
	return g.life.Err()
}

// checkAs fails unless the sandbox takes an operation as a user.
func (g *guest) checkAs(user string, op lifecycle.Operation) error {
	if description.NeedsUsers(user) {
		if err := g.require(provider.Users); err != nil {
			return err
		}
	}
	return g.life.Check(op)
}

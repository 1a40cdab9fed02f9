package sandbox

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/state"
	"github.com/sandbox/sandbox/provider"
)

// A Sandbox is one isolated guest. It behaves the same on every engine; where
// an engine lacks a feature, the call fails with [errors.ErrUnsupported].
//
// Only this package implements it, so that it can gain methods.
type Sandbox interface {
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

	// Files is the guest's filesystem, as the sandbox's user sees it.
	Files() Files

	// Dial connects to a TCP port on the guest's loopback interface.
	Dial(ctx context.Context, port int) (net.Conn, error)
	// WaitForPort returns once a port accepts connections.
	WaitForPort(ctx context.Context, port int) error

	// SetEgress replaces the policy, and closes the connections that the new one
	// would not allow. Commands that start later have its secrets' placeholders.
	// If the first policy cannot be put in place, the sandbox ends.
	SetEgress(ctx context.Context, policy egress.Policy) error

	Info() Info
	// Done is closed once the sandbox has ended and its resources are released.
	Done() <-chan struct{}
	// Err is nil while the sandbox lives. Then it wraps [ErrClosed] or [ErrDead].
	Err() error
	// Close ends the sandbox, whatever the guest does, and waits for that. It
	// may be called more than once.
	Close() error

	sealed()
}

// Info describes a sandbox.
type Info struct {
	ID string `json:"id"`
	// Route holds the provider, the boundary and the limits.
	Route
	Persistence  Persistence  `json:"persistence"`
	Capabilities Capabilities `json:"capabilities"`

	Image string `json:"image"`
	// ImageID names the image's content, where it has such a name.
	ImageID string `json:"imageId,omitzero"`
	// User and Dir are the defaults for commands and files.
	User string `json:"user,omitzero"`
	Dir  string `json:"dir"`
	// Caveats says, in sentences, where the sandbox differs from its image.
	Caveats []string `json:"caveats,omitzero"`

	Created time.Time `json:"created"`
}

// box is the one implementation of [Sandbox].
type box struct {
	manager  *Manager
	engine   *engine
	lease    *state.Lease
	instance provider.Instance
	info     Info

	egressMu sync.Mutex
	gateway  atomic.Pointer[egress.Gateway] // nil until there is a policy

	lifetime   context.Context // its cause is why the sandbox ended
	end        context.CancelCauseFunc
	released   chan struct{}
	releaseErr error // set before released is closed
}

func newBox(m *Manager, req request, choice choice, lease *state.Lease, instance provider.Instance) *box {
	learned := instance.Info()
	b := &box{manager: m, engine: choice.engine, lease: lease, instance: instance, released: make(chan struct{})}
	b.info = Info{
		ID: lease.ID, Route: choice.Route, Persistence: req.Persistence, Capabilities: choice.caps,
		Image: req.Image, ImageID: learned.ImageID, User: learned.User, Dir: learned.Dir, Caveats: learned.Caveats,
		Created: time.Now(),
	}
	b.lifetime, b.end = context.WithCancelCause(context.Background())
	return b
}

// supervise waits for the first reason to end the sandbox, and releases it.
func (b *box) supervise(lifetime time.Duration) {
	var expired <-chan time.Time
	if lifetime > 0 {
		expired = time.After(lifetime)
	}
	select {
	case <-b.lifetime.Done():
	case <-b.instance.Done():
		b.end(b.instance.Err())
	case <-expired:
		b.destroy(ErrExpired)
	}
	b.releaseErr = errors.Join(b.instance.Close(), b.closeEgress(), release(b.lifetime, b.engine, b.lease))
	if !errors.Is(b.Err(), ErrClosed) {
		b.manager.cfg.Logger.Warn("a sandbox ended", "id", b.info.ID, "error", errors.Join(b.Err(), b.releaseErr))
	}
	b.manager.forget(b)
	close(b.released)
}

func (b *box) destroy(cause error) { b.end(fmt.Errorf("%w: %w", ErrDead, cause)) }

func (b *box) Close() error {
	b.end(errSandboxClosed)
	<-b.released
	return b.releaseErr
}

func (b *box) Done() <-chan struct{} { return b.released }

func (b *box) Err() error {
	if err := b.instance.Err(); err != nil {
		b.end(err)
	}
	return context.Cause(b.lifetime)
}

// explain replaces an engine's account of the sandbox's end with the first cause.
func (b *box) explain(err error) error {
	if errors.Is(err, ErrDead) {
		if cause := b.Err(); cause != nil {
			return cause
		}
	}
	return err
}

// require fails if the sandbox has ended, or lacks one of the features.
func (b *box) require(features ...Feature) error {
	for _, feature := range features {
		if !b.info.Capabilities.Has(feature) {
			return fmt.Errorf("%s: %w", b.info.Provider, new(lacks(b.info.Capabilities, feature)))
		}
	}
	return b.Err()
}

func (b *box) requireUser(user string) error {
	if needsUsers(user) {
		return b.require(provider.Users)
	}
	return b.Err()
}

func (b *box) Info() Info {
	info := b.info
	info.Capabilities = cloneCapabilities(info.Capabilities)
	info.Unenforced, info.Caveats = slices.Clone(info.Unenforced), slices.Clone(info.Caveats)
	return info
}

func (*box) sealed() {}

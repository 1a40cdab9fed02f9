package sandbox

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/ledger"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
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
	// If the first policy cannot be put in place, the sandbox ends. During a rollback it
	// waits, and then gives [ErrClosed] if the sandbox was replaced.
	SetEgress(ctx context.Context, policy egress.Policy) error

	// Mount adds a directory that is kept apart from the image.
	Mount(ctx context.Context, m Mount) error
	// MountWorkspace copies a checkout on the host to [WorkspaceDir], for the sandbox's
	// user, without what git ignores or what looks like a credential.
	MountWorkspace(ctx context.Context, dir string, opts workspace.Options) (*workspace.Workspace, error)
	// Workspace returns that again, or fails with [ErrNotFound]. It works after a resume,
	// in a fork, and where a later snapshot of that directory is mounted there.
	Workspace(ctx context.Context) (*workspace.Workspace, error)
	// Changes returns what has been done to the workspace so far. Each file that is then
	// written to a patch or applied is decided on and recorded, so do that before Close.
	// If a changed file holds a secret, they come together with [ErrSecret], and list that file
	// as refused. For a sandbox that has died, they are those of its last save.
	Changes(ctx context.Context) (*workspace.Changes, error)

	// Snapshot stores files, or memory too, as they are at one moment. The sandbox
	// stands still meanwhile, and then goes on, even if the snapshot fails.
	Snapshot(ctx context.Context, opts SnapshotOptions) (snapshot.ID, error)
	// Fork starts n ephemeral copies, of the files or with opts.Memory of the processes
	// too. They have this sandbox's spec, policy and placeholders, and its binds; its
	// volumes are plain directories of their own.
	Fork(ctx context.Context, n int, opts ForkOptions) ([]Sandbox, error)
	// Rollback starts a sandbox from a filesystem or memory snapshot, which takes this
	// one's place: its name, volumes, policy, limits and deadline, and what it has spent of
	// the policy's budgets. If it fails, as it does if a volume cannot be saved whole, this one goes on.
	Rollback(ctx context.Context, id snapshot.ID) (Sandbox, error)
	// Pause saves a persistent sandbox and ends it, for [Manager.Resume]. If the save
	// fails, the sandbox goes on. If it only leaves out paths that cannot be read or stored,
	// the sandbox ends, and the error wraps [ErrNotSaved] and names them.
	Pause(ctx context.Context) error
	// SetPersistence changes what is to last. An ephemeral sandbox, such as a fork, gets
	// the name and a first save; any other keeps its own. With [Ephemeral] the name and its
	// save are deleted, so that Close then saves only the volumes.
	SetPersistence(ctx context.Context, level Persistence, name string) error
	// Keep has an ephemeral sandbox's mounts, or all its files, saved under a new name if it
	// times out or it or its owner dies. A sandbox with a workspace does that by itself. The
	// name has [KeptLabel], and is in [Info] once the sandbox has ended. Each call adds to the
	// earlier ones. Forks and rollbacks do not inherit it, and a persistent sandbox needs none.
	Keep(ctx context.Context, opts KeepOptions) error
	// Restart starts a successor to a sandbox that has died, with the files that it had at its end
	// and its spec, policy, log and deadline. It needs a name, a workspace, Keep or [Spec.KeepFiles].
	// It refuses one that timed out or whose log failed. [Info.Losses] says what did not come back.
	Restart(ctx context.Context) (Sandbox, error)

	// SetLifetime has the sandbox time out so long from now, or never if that is zero.
	SetLifetime(lifetime time.Duration) error
	// Resize changes the memory and CPU limits that are set in limits. It fails with
	// [ErrLimit] if the workload holds more memory, and does not wait for the budget.
	Resize(ctx context.Context, limits Limits) error
	// Usage measures what the sandbox takes from the host.
	Usage(ctx context.Context) (Usage, error)

	Info() Info
	// Done is closed once the sandbox has ended and its resources are released.
	Done() <-chan struct{}
	// Err is nil while the sandbox lives. Then it wraps [ErrClosed] or [ErrDead].
	Err() error
	// Close saves what is to last, ends the sandbox whatever the guest does, and
	// waits for that. A save that falls short gives [ErrNotSaved]. It may be called
	// more than once.
	Close() error

	sealed()
}

// Info describes a sandbox.
type Info struct {
	// ID is new at each resume. Name is set if the sandbox is persistent.
	ID   string `json:"id"`
	Name string `json:"name,omitzero"`
	// Log is the id of its record in [Manager.Audit], which a resume goes on with.
	Log string `json:"log,omitzero"`
	// Route holds the provider, the boundary and the limits.
	Route
	Persistence  Persistence  `json:"persistence"`
	Capabilities Capabilities `json:"capabilities"`

	Image string `json:"image"`
	// ImageID names the image's content, where it has such a name.
	ImageID string `json:"imageId,omitzero"`
	// User and Dir are the defaults for commands and files.
	User   string  `json:"user,omitzero"`
	Dir    string  `json:"dir"`
	Mounts []Mount `json:"mounts,omitzero"`
	// Caveats says, in sentences, where the sandbox differs from its image.
	Caveats []string `json:"caveats,omitzero"`
	// Losses says, in sentences, what its name and volumes lack of what was last written
	// to them: which went back to an older save, and which paths a save left out.
	Losses []string `json:"losses,omitzero"`
	// Marked says that a command has been given one of [Cmd.Secrets].
	Marked bool `json:"marked,omitzero"`

	Labels map[string]string `json:"labels,omitempty"`

	Created time.Time `json:"created"`
	// Deadline is when its lifetime ends or, if it is held, its grace.
	Deadline time.Time `json:"deadline,omitzero"`
	// Held says that it timed out and could not be saved. See [Config.UnsavedGrace].
	Held bool `json:"held,omitzero"`
}

// box is the one implementation of [Sandbox].
type box struct {
	shared *shared
	// owner is the manager in the sandbox's namespace, which a claim may change.
	owner    atomic.Pointer[Manager]
	engine   *engine
	lease    *state.Lease
	share    *ledger.Share
	instance provider.Instance
	saver    provider.Saver // nil if the engine keeps nothing
	log      logWriter      // nil if nothing is recorded
	// seen holds the values that egress secrets have had, which every save is scanned for.
	seen seenSecrets
	// secretReaders each tell seen and the log the value of one of the policy's secrets.
	secretReaders atomic.Pointer[[]func(context.Context)]
	valuesHidden  atomic.Int64
	// createdFrom is the Spec.From of the sandbox's first run, through resumes and rollbacks.
	createdFrom snapshot.ID
	bootTime    time.Duration
	// isReady is set once a caller has it, and isPooled until a pool's member is claimed.
	isReady, isPooled atomic.Bool
	// isReplaced is set while a rollback starts its successor.
	isReplaced atomic.Bool

	// mu guards these. All but spec.Egress, identity and the schedule change only in turn too.
	mu       sync.Mutex
	spec     Spec
	info     Info
	name     *nameLock // nil if the sandbox is ephemeral
	mounts   []*mount
	identity *egress.Identity
	late     map[string][]string
	// laterEnv is the part of spec.Env that came with a claim, which the engine does not know.
	laterEnv map[string]string
	schedule

	// policyLock is held while the egress policy changes, or must not. It is taken after turn.
	policyLock chan struct{}
	// policyVersion counts the policies that have been applied. mu guards it, with spec.Egress.
	policyVersion int
	gateway       atomic.Pointer[egress.Gateway] // nil until there is a policy
	// spentBefore is what the sandbox that this one replaced had used of the policy's budgets.
	spentBefore egress.Spent

	// turn is a lock, for these, that a context can give up on.
	turn chan struct{}
	stored
	// isFrozen is set while a snapshot has the guest stopped.
	isFrozen atomic.Bool

	lifetime context.Context // its cause is why the sandbox ended
	end      context.CancelCauseFunc
	// patience ends when there is no more time to save what the engine has left.
	patience   context.Context
	hurry      context.CancelFunc
	released   chan struct{}
	releaseErr error // set before released is closed
}

// newBox returns one that has no instance yet, and whose turn is taken.
func newBox(m *Manager, e *engine, lease *state.Lease) *box {
	b := &box{shared: m.shared, engine: e, lease: lease, late: map[string][]string{}, turn: make(chan struct{}, 1), released: make(chan struct{})}
	b.policyLock = make(chan struct{}, 1)
	b.owner.Store(m)
	b.turn <- struct{}{}
	b.info.ID, b.info.Provider, b.clean = lease.ID, e.Name(), map[[sha256.Size]byte]bool{}
	b.lifetime, b.end = context.WithCancelCause(context.Background())
	b.patience, b.hurry = context.WithCancel(context.Background())
	return b
}

func (b *box) manager() *Manager { return b.owner.Load() }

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
	b.mu.Lock()
	defer b.mu.Unlock()
	info := b.info
	info.Capabilities, info.Labels, info.Deadline = cloneCapabilities(info.Capabilities), maps.Clone(info.Labels), b.deadline
	info.Unenforced, info.Caveats = slices.Clone(info.Unenforced), slices.Clone(info.Caveats)
	info.Losses = slices.Clone(info.Losses)
	for _, m := range b.mounts {
		info.Mounts = append(info.Mounts, m.Mount)
	}
	return info
}

func (*box) sealed() {}

package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/lifecycle"
	"github.com/sandbox/sandbox/internal/persist"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/workspace"
)

// A Sandbox is one isolated guest. It behaves the same on every engine; where
// an engine lacks a feature, the call fails with [errors.ErrUnsupported].
//
// Only this package implements it, so that it can gain methods.
type Sandbox interface {
	Guest

	// SetEgress replaces the policy, and closes the connections that the new one
	// would not allow. Commands that start later have its secrets' placeholders.
	// If the first policy cannot be put in place, the sandbox ends. During a rollback it
	// waits, and then gives [ErrClosed] if the sandbox was replaced.
	SetEgress(ctx context.Context, policy egress.Policy) error

	// Mount adds a directory that is kept apart from the image.
	Mount(ctx context.Context, m Mount) error
	// MountWorkspace copies a checkout on the host to [WorkspaceDir], for the sandbox's
	// user, without what git ignores or what looks like a credential.
	//
	// In a sandbox that was prepared with a workspace, by a snapshot or a pool, the first call starts a task: the files
	// become the checkout's, what the set-up has added stays, and none of the set-up is among the changes. In any other
	// that has a workspace, it fails with [ErrExists].
	MountWorkspace(ctx context.Context, dir string, opts workspace.Options) (*workspace.Workspace, error)
	// UpdateWorkspace takes in what has changed in the checkout. It keeps what is ignored, and the guest's own work. A
	// file that both sides have changed stays as the guest has it, and is among the result's Conflicts.
	UpdateWorkspace(ctx context.Context) (*workspace.Workspace, error)
	// Workspace returns the copy again, or fails with [ErrNotFound]. It works after a resume,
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
	// Detach leaves a sandbox running for [Spec.Outlive], for [Manager.Resume] to adopt in any process. Calls in
	// progress then fail with [ErrDetached], and their commands run on. [Process.Offset] says where to attach again.
	Detach(ctx context.Context) error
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
	// KeepAwake keeps the sandbox from being idle until release is called, which must be once.
	KeepAwake() (release func())
	// Resize changes the memory and CPU limits that are set in limits. It fails with
	// [ErrLimit] if the workload holds more memory, and does not wait for the budget.
	Resize(ctx context.Context, limits Limits) error
	// Usage measures what the sandbox takes from the host.
	Usage(ctx context.Context) (Usage, error)

	// Close saves what is to last, ends the sandbox whatever the guest does, and
	// waits for that. A save that falls short gives [ErrNotSaved]. It may be called
	// more than once.
	Close() error
}

// Info describes a sandbox.
type Info struct {
	// ID is new at each resume, and stays through an adoption. Name is set if the sandbox is persistent.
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
	// Startup is what the image says to run.
	Startup Startup `json:"startup,omitzero"`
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
	// Outlive is the [Spec.Outlive] in force, which a resume may have taken from the name.
	Outlive time.Duration `json:"outlive,omitzero"`
	// Held says that it timed out and could not be saved. See [Config.UnsavedGrace].
	Held bool `json:"held,omitzero"`
}

// sandbox is the one implementation of [Sandbox]. It joins a description, a lifecycle, a gate
// and persistence to an engine's instance. Each of those parts owns its state and its locks.
type sandbox struct {
	guest
	// manager is the one for the sandbox's namespace, which a claim may change.
	manager atomic.Pointer[Manager]

	persist *persist.Sandbox
	share   *capacity.Share
	// visitors serves other processes. It is nil if none can connect.
	visitors *visitors
	// group is nil unless the sandbox is a member of one, or a fork of a member, and groupLinks lead to its members.
	// hasResumedMemory says that it started with processes.
	group            *Group
	groupLinks       []egress.Link
	hasResumedMemory bool
	// bootTime is how long the start took, once it had its share of the budget.
	bootTime time.Duration

	// salvaging bounds the salvage after the sandbox's end. postponeSalvage leaves that to the next Open.
	salvaging       context.Context
	postponeSalvage context.CancelFunc
}

func (s *sandbox) Info() Info {
	d := s.description.Get()
	guest := d.Actual.Guest
	info := Info{
		ID: d.ID, Name: d.Name, Log: d.Settings.Log, Route: routeOf(d.Actual),
		Persistence: d.Settings.Persistence, Capabilities: description.CloneCapabilities(d.Actual.Capabilities),
		Image: d.Settings.Image, ImageID: guest.ImageID, Startup: cloneStartup(guest.Startup),
		User: guest.User, Dir: guest.Dir,
		Caveats: slices.Clone(guest.Caveats), Losses: slices.Clone(d.Losses), Marked: d.Marked,
		Labels: maps.Clone(d.Settings.Labels), Created: d.Created,
		Deadline: s.life.Deadline(), Outlive: d.Settings.Outlive, Held: s.life.LastLiveState() == lifecycle.Held,
	}
	for _, m := range d.Settings.Mounts {
		info.Mounts = append(info.Mounts, Mount(m))
	}
	return info
}

func (s *sandbox) listing() description.Listing {
	return s.description.Get().Listing(s.life.LastLiveState())
}

func (s *sandbox) emit(kind EventKind, err error) { s.core.emit(kind, s.listing(), err) }

// exclusive is [lifecycle.Machine.Exclusive] for work that needs an engine with some persistence.
func (s *sandbox) exclusive(
	ctx context.Context, op lifecycle.Operation, needed Persistence, work func(context.Context) error,
) error {
	if err := s.actual().RequirePersistence(needed); err != nil {
		return err
	}
	return s.life.Exclusive(ctx, op, work)
}

func (s *sandbox) SetLifetime(lifetime time.Duration) error {
	if lifetime < 0 {
		return errs.Invalidf("lifetime", "%v is negative", lifetime)
	}
	if err := s.life.Check(lifecycle.Work); err != nil {
		return err
	}
	if err := s.life.SetLifetime(lifetime); err != nil {
		return err
	}
	s.gate.NoteLifetime(lifetime)
	return s.persist.UpdateTerms()
}

func (s *sandbox) KeepAwake() (release func()) { return s.life.Use() }

func (s *sandbox) Resize(ctx context.Context, asked Limits) (err error) {
	ctx, end := s.begin(ctx, "resize")
	defer end(&err)
	if err := s.require(provider.Resize); err != nil {
		return err
	}
	resizer, ok := s.instance.(provider.Resizer)
	if !ok {
		return fmt.Errorf("%s declares resizing but cannot do it: %w", s.actual().Provider, errors.ErrUnsupported)
	}
	resize := func(ctx context.Context) error {
		next, err := s.admitLimits(asked)
		if err != nil {
			return err
		}
		if err := s.share.Resize(ctx, next, func() error { return resizer.Resize(ctx, next) }); err != nil {
			return err
		}
		s.description.Update(func(d *description.Sandbox) {
			d.Actual.Limits = next
			d.Settings.Limits.Memory = cmp.Or(asked.Memory, d.Settings.Limits.Memory)
			d.Settings.Limits.CPUs = cmp.Or(asked.CPUs, d.Settings.Limits.CPUs)
		})
		s.gate.NoteResize(next)
		s.persist.Refresh()
		return nil
	}
	err = s.life.Exclusive(ctx, lifecycle.Work, func(ctx context.Context) error {
		return s.persist.WithoutTerms(func() error { return resize(ctx) })
	})
	if err != nil {
		return fmt.Errorf("resize: %w", err)
	}
	s.emit(EventResized, nil)
	return nil
}

// admitLimits returns the present limits with those that a resize asks for in their place.
func (s *sandbox) admitLimits(asked Limits) (Limits, error) {
	actual := s.actual()
	next := actual.Limits
	if err := description.CheckLimits(asked); err != nil {
		return next, errs.Invalid("limits", err)
	}
	for _, l := range description.Limits {
		switch wanted, had := l.Get(asked), l.Get(next); {
		case wanted == 0 || wanted == had:
		case l.Feature != provider.MemoryLimit && l.Feature != provider.CPULimit:
			return next, errs.Invalidf("limits", "the %s limit cannot be changed", l.Name)
		case !actual.Capabilities.Has(l.Feature):
			return next, actual.Require(l.Feature)
		case wanted == Unlimited || had == 0:
			return next, errs.Invalidf("limits", "a %s limit can be changed, but not added or lifted", l.Name)
		default:
			l.Set(&next, wanted)
		}
	}
	if ceiling := s.core.cfg.Ceiling; ceiling != nil {
		if err := ceiling.narrowLimits(&asked); err != nil {
			return next, errs.Wrap(ErrOverCeiling, err)
		}
	}
	return next, nil
}

func (s *sandbox) Usage(ctx context.Context) (Usage, error) {
	usage, err := s.measure(ctx)
	if err := cmp.Or(s.life.Err(), err); err != nil { // the sandbox's end explains a failure best
		return Usage{}, err
	}
	return usage, nil
}

func (s *sandbox) measure(ctx context.Context) (usage Usage, err error) {
	actual := s.actual()
	if remote, ok := s.instance.(provider.RemoteMeter); ok && actual.Capabilities.Remote {
		return remote.Measure(ctx)
	}
	meter, ok := s.instance.(provider.Meter)
	if !ok {
		return usage, fmt.Errorf("%s cannot measure a sandbox: %w", actual.Provider, errors.ErrUnsupported)
	}
	usage = meter.Usage()
	if actual.Limits.Disk > 0 {
		usage.Disk, err = meter.DiskUsage(ctx)
	}
	return usage, err
}

// memoryInUse is zero if the engine cannot tell.
func (s *sandbox) memoryInUse() int64 {
	if meter, ok := s.instance.(provider.Meter); ok {
		return meter.Usage().Memory
	}
	return 0
}

// workload is a sandbox as a [capacity.Workload].
type workload struct{ *sandbox }

func (w workload) Memory() int64 {
	bytes := w.memoryInUse()
	if limit := w.MemoryLimit(); limit > 0 && w.life.IsFrozen() {
		return min(bytes, limit) // the rest is a memory snapshot on its way out
	}
	return bytes
}

func (w workload) MemoryLimit() int64 { return w.actual().Limits.Memory }

func (w workload) IsLeaving() bool { return w.life.HasEnded() || w.life.State() == lifecycle.Replacing }

func (w workload) Fail(cause error) { w.life.Fail(cause) }

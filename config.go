package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"math/bits"
	"slices"
	"time"

	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/snapshot"
)

// Config is the part of the setup that the program's author decides. Only
// Providers is required.
type Config struct {
	// Providers are tried in order.
	Providers []Provider

	// StateDir is a private directory, which several processes of one user may
	// share. The default is $SANDBOX_STATE_DIR, or else "sandbox" in the XDG
	// state directory.
	StateDir string
	// CacheDir holds images and compiled code. The default is inside StateDir.
	CacheDir string
	// MaxCache is the bytes that it is trimmed to. What a sandbox or a snapshot needs
	// is spared. The default is 20 GiB.
	MaxCache int64
	// MaxUnsaved bounds the bytes of the remains that are kept when saves fail: see [Manager.Unsaved]. The oldest of
	// the namespace that holds most go first, and the newest of all is spared. The default is 20 GiB.
	MaxUnsaved int64
	// CollectInterval is how often the manager does [Manager.Collect] by itself, while it is open or
	// as it closes. In between, it collects each store, cache or shared bucket that has grown. The
	// default is an hour, and a negative one turns all of that off.
	CollectInterval time.Duration

	// DefaultImage is for a Spec that names none.
	DefaultImage string
	// Build, if set, lets an image be "dockerfile:PATH". Set it to build.OnDemand. It builds the
	// Dockerfile or the directory at path under name, as spec allows, and returns the image.
	Build func(ctx context.Context, m *Manager, path, name string, spec Spec) (image string, _ error)
	// Ceiling, if set, bounds what a Spec may ask for.
	Ceiling *Ceiling
	// Budget bounds all the sandboxes together.
	Budget Budget

	// Egress sets up every sandbox's gateway. Its Sandbox, Identity and Decide
	// must be left empty, since each has its own.
	Egress egress.Options
	// ReportRefusals makes each connection that a sandbox without a policy tries a denial, in Egress.OnEvent and in
	// the log. The guest then has an interface, and names resolve there, but nothing can be reached.
	ReportRefusals bool

	// Decide has the last word on each action that the spec and its policy allow, and an
	// error refuses. It is called concurrently, and may wait for a person: ctx ends when
	// the caller or the guest gives up. It must not use the sandbox that it is asked about.
	Decide func(ctx context.Context, sb Listing, action audit.Action) error
	// Audit sets up the signed log that each sandbox has, unless NoAudit is set. The
	// default key is in the state directory.
	Audit   audit.Options
	NoAudit bool

	// NoConnect keeps other processes from using this manager's sandboxes. See [Manager.Connect]. Set it under
	// testing/synctest, whose clock stands still while a sandbox listens for them.
	NoConnect bool

	// Snapshots sets up each namespace's store. Its Progress defaults to the one below.
	Snapshots snapshot.Options
	// RemoteStore, if set, gives the place from which a namespace fetches the snapshots that it lacks.
	RemoteStore func(namespace string) snapshot.Remote
	// ShareNames keeps named sandboxes and volumes in RemoteStore, and sends it each snapshot
	// that is taken, so that one paused here resumes on any machine that has the same
	// RemoteStore and Snapshots.Key. A lease there gives each name to one machine at a time.
	ShareNames bool
	// LeaseTime is how long a machine that has died keeps its names. One that cannot
	// renew a lease ends its sandbox before then. The default is 3 minutes.
	LeaseTime time.Duration
	// MemoryDir is a tmpfs for memory images while they are not encrypted. The default is /dev/shm. A current gVisor
	// writes none.
	MemoryDir string
	// KeepWarm is how long a snapshot's memory stays there after a sandbox has started from it,
	// so that the next need not decrypt it. It goes sooner if memory runs short. The default is not at all.
	KeepWarm time.Duration
	// SaveTimeout bounds each snapshot, mount and save. The default is 10 minutes.
	SaveTimeout time.Duration
	// VolumeInterval is how often a running sandbox's volumes are saved. The default is 5 minutes.
	VolumeInterval time.Duration
	// UnsavedGrace is how long a sandbox is held that timed out and could not be saved.
	// It is frozen and has no network, but its files can be read, and Snapshot, Pause and
	// Close work. The default is 10 minutes.
	UnsavedGrace time.Duration

	// KillGrace is how long a guest has to end a process that timed out or was
	// killed. After it, the host ends the whole sandbox. The default is 10 seconds.
	KillGrace time.Duration
	// MaxCopyOut bounds the bytes that one [Files.CopyOut] writes to the host.
	// The default is 8 GiB.
	MaxCopyOut int64

	// Progress is told how images and snapshots advance. It may be called concurrently.
	Progress func(Progress)
	// OnEvent may be called concurrently. The sandbox waits for it, so it must not
	// wait for the sandbox or the manager.
	OnEvent func(Event)
	// Logger gets the events, and what no caller is there to hear. The default discards it.
	Logger *slog.Logger
	// TracerProvider and MeterProvider get spans and metrics. By default there are none,
	// whatever OpenTelemetry's global providers are.
	TracerProvider trace.TracerProvider
	MeterProvider  metric.MeterProvider
}

// A Budget bounds all of one manager's sandboxes together. Each counts with its
// limits, or with the default ones where it has none. A pool's idle members count
// too, and give way to any other sandbox. One that runs on another machine counts
// only towards Sandboxes.
type Budget struct {
	// Sandboxes is how many may exist at once. The default is no bound.
	Sandboxes int
	// Memory is the bytes that they may really use. The default is three quarters of
	// what the host or its container has; [Unlimited] is no bound.
	Memory int64
	// CPUs is the processors that they share. The default is no bound.
	CPUs float64
	// Overcommit is how many times Memory and CPUs their limits may add up to. The
	// default is 4. If they then use more than Memory, the one that uses most is
	// ended, with [ErrOutOfMemory]. At 1 that cannot happen.
	Overcommit float64
	// Wait makes Create, Resume and Claim wait for room, in order, until their
	// context ends. Otherwise they fail at once with a [*BudgetError].
	Wait bool

	_ [0]func() // so that it can gain fields of any type
}

// An EventKind is a step in a sandbox's life. More may be added.
type EventKind string

// The kinds of [Event].
const (
	// EventStarted is a sandbox that is ready, in a pool or for a caller.
	EventStarted EventKind = "started"
	// EventAdopted is one that this manager has taken over while it ran. See [Spec.Outlive].
	EventAdopted EventKind = "adopted"
	// EventClaimed is one that has left its pool for a caller.
	EventClaimed EventKind = "claimed"
	// EventResized is a change of limits.
	EventResized EventKind = "resized"
	// EventVolumesSaved comes at each [Config.VolumeInterval], with Err if the save failed or left out a path.
	EventVolumesSaved EventKind = "volumes-saved"
	// EventHeld is one that timed out and could not be saved. See [Config.UnsavedGrace].
	EventHeld EventKind = "held"
	// EventEnded has Err unless it was closed, paused or detached, and all went well.
	EventEnded EventKind = "ended"
	// EventRecovered is a [Recovery].
	EventRecovered EventKind = "recovered"
	// EventRefillFailed is a pool's. It will try again.
	EventRefillFailed EventKind = "refill-failed"
)

// An Event is something that happened to a sandbox.
type Event struct {
	Kind    EventKind
	Time    time.Time
	Sandbox Listing
	Err     error
}

// withDefaults checks the configuration, and fills in each field that is zero.
func (c Config) withDefaults() (_ Config, err error) {
	if err := c.check(); err != nil {
		return c, errs.Invalid("config", err)
	}
	if c.StateDir == "" {
		if c.StateDir, err = state.Default(); err != nil {
			return c, err
		}
	}
	if c.Ceiling != nil {
		if c.Ceiling, err = c.Ceiling.resolved(); err != nil {
			return c, errs.Invalid("ceiling", err)
		}
	}
	hostMemory, _ := capacity.HostMemory()
	c.Budget.Memory = cmp.Or(c.Budget.Memory, hostMemory/4*3)
	c.Budget.Overcommit = cmp.Or(c.Budget.Overcommit, 4)
	c.MaxCache = cmp.Or(c.MaxCache, cache.DefaultLimit)
	c.MaxCopyOut = cmp.Or(c.MaxCopyOut, 8<<30)
	c.MemoryDir = cmp.Or(c.MemoryDir, hostfs.DefaultMemoryDir)
	c.CollectInterval = cmp.Or(c.CollectInterval, time.Hour)
	c.KillGrace = cmp.Or(c.KillGrace, 10*time.Second)
	c.LeaseTime = cmp.Or(c.LeaseTime, 3*time.Minute)
	c.SaveTimeout = cmp.Or(c.SaveTimeout, 10*time.Minute)
	c.UnsavedGrace = cmp.Or(c.UnsavedGrace, 10*time.Minute)
	c.VolumeInterval = cmp.Or(c.VolumeInterval, 5*time.Minute)
	if c.Progress == nil {
		c.Progress = func(Progress) {}
	}
	if c.Snapshots.Progress == nil {
		c.Snapshots.Progress = c.Progress
	}
	if c.RemoteStore == nil {
		c.RemoteStore = func(string) snapshot.Remote { return nil }
	}
	if c.Logger == nil {
		c.Logger = slog.New(slog.DiscardHandler)
	}
	return c, nil
}

func (c Config) check() error {
	if err := checkProviders(c.Providers); err != nil {
		return err
	}
	budget := c.Budget
	switch {
	case c.Egress.Identity != nil || c.Egress.Sandbox != "":
		return errors.New("sandboxes cannot share an egress identity")
	case c.Egress.Decide != nil:
		return errors.New("set Config.Decide in place of Egress.Decide")
	case c.ShareNames && (c.RemoteStore == nil || c.Snapshots.Key == ""):
		return errors.New("Config.ShareNames needs Config.RemoteStore, and the Config.Snapshots.Key of all machines")
	case min(c.MaxCopyOut, c.MaxCache, c.MaxUnsaved) < 0:
		return errors.New("MaxCopyOut, MaxCache and MaxUnsaved cannot be negative")
	case c.Snapshots.Retention < 0:
		return errors.New("Snapshots.Retention cannot be negative")
	case budget.Sandboxes < 0, budget.Memory < Unlimited, budget.CPUs < 0, math.IsNaN(budget.CPUs):
		return errors.New("the budget is negative")
	case budget.Overcommit != 0 && budget.Overcommit < 1, math.IsNaN(budget.Overcommit):
		return fmt.Errorf("an overcommit of %v is less than 1", budget.Overcommit)
	}
	for name, length := range map[string]time.Duration{
		"KillGrace": c.KillGrace, "LeaseTime": c.LeaseTime, "KeepWarm": c.KeepWarm, "SaveTimeout": c.SaveTimeout,
		"VolumeInterval": c.VolumeInterval, "UnsavedGrace": c.UnsavedGrace,
		"CollectInterval": max(0, c.CollectInterval),
	} {
		if length != 0 && length < time.Millisecond { // as when seconds were meant
			return fmt.Errorf("%s is %v, and must be zero or at least a millisecond", name, length)
		}
	}
	return nil
}

func checkProviders(providers []Provider) error {
	if len(providers) == 0 {
		return errors.New("no providers; pass auto.Providers(), or one engine's New")
	}
	var names []string
	for _, p := range providers {
		switch {
		case p == nil:
			return errors.New("a provider is nil")
		case p.Name() == "":
			return errors.New("a provider has no name")
		case slices.Contains(names, p.Name()):
			return fmt.Errorf("two providers are named %q", p.Name())
		case bits.OnesCount8(uint8(p.Isolation())) != 1 || p.Isolation()&^allBoundaries != 0:
			return fmt.Errorf("provider %q must have exactly one boundary, not %q", p.Name(), p.Isolation())
		}
		names = append(names, p.Name())
	}
	return nil
}

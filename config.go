package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math/bits"
	"slices"
	"time"

	"go.opentelemetry.io/otel/metric"
	metricnoop "go.opentelemetry.io/otel/metric/noop"
	"go.opentelemetry.io/otel/trace"
	tracenoop "go.opentelemetry.io/otel/trace/noop"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/snapshot"
)

const defaultMaxUnsaved = 20 << 30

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
	// Ceiling, if set, bounds what a Spec may ask for.
	Ceiling *Ceiling
	// Budget bounds all the sandboxes together.
	Budget Budget

	// Egress sets up every sandbox's gateway. Its Sandbox, Identity and Decide
	// must be left empty, since each has its own.
	Egress egress.Options

	// Decide has the last word on each action that the spec and its policy allow, and an
	// error refuses. It is called concurrently, and may wait for a person: ctx ends when
	// the caller or the guest gives up. It must not use the sandbox that it is asked about.
	Decide func(ctx context.Context, sb Listing, action audit.Action) error
	// Audit sets up the signed log that each sandbox has, unless NoAudit is set. The
	// default key is in the state directory.
	Audit   audit.Options
	NoAudit bool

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
	// MemoryDir is a tmpfs for memory images while they are not encrypted. The default is /dev/shm.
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

func (c Config) withDefaults() (Config, error) {
	if err := c.check(); err != nil {
		return c, invalid("config", err)
	}
	var err error
	if c.StateDir == "" {
		if c.StateDir, err = state.Default(); err != nil {
			return c, err
		}
	}
	if c.Ceiling != nil {
		if c.Ceiling, err = c.Ceiling.resolved(); err != nil {
			return c, invalid("ceiling", err)
		}
	}
	if c.Budget, err = c.Budget.withDefaults(); err != nil {
		return c, invalid("config", err)
	}
	c.MaxCache, c.CollectInterval, c.UnsavedGrace = cmp.Or(c.MaxCache, 20<<30), cmp.Or(c.CollectInterval, time.Hour), cmp.Or(c.UnsavedGrace, 10*time.Minute)
	c.MaxUnsaved = cmp.Or(c.MaxUnsaved, defaultMaxUnsaved)
	if c.TracerProvider == nil {
		c.TracerProvider = tracenoop.NewTracerProvider()
	}
	if c.MeterProvider == nil {
		c.MeterProvider = metricnoop.NewMeterProvider()
	}
	if c.KillGrace == 0 {
		c.KillGrace = 10 * time.Second
	}
	if c.MaxCopyOut == 0 {
		c.MaxCopyOut = 8 << 30
	}
	if c.Progress == nil {
		c.Progress = func(Progress) {}
	}
	if c.Snapshots.Progress == nil {
		c.Snapshots.Progress = c.Progress
	}
	if c.RemoteStore == nil {
		c.RemoteStore = func(string) snapshot.Remote { return nil }
	}
	c.MemoryDir, c.LeaseTime = cmp.Or(c.MemoryDir, "/dev/shm"), cmp.Or(c.LeaseTime, 3*time.Minute)
	c.SaveTimeout, c.VolumeInterval = cmp.Or(c.SaveTimeout, 10*time.Minute), cmp.Or(c.VolumeInterval, 5*time.Minute)
	if c.Logger == nil {
		c.Logger = slog.New(slog.DiscardHandler)
	}
	return c, nil
}

func (c Config) check() error {
	if len(c.Providers) == 0 {
		return errors.New("no providers; pass auto.Providers(), or one engine's New")
	}
	var names []string
	for _, p := range c.Providers {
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
	if c.Egress.Identity != nil || c.Egress.Sandbox != "" {
		return errors.New("sandboxes cannot share an egress identity")
	}
	if c.Egress.Decide != nil {
		return errors.New("set Config.Decide in place of Egress.Decide")
	}
	if c.ShareNames && (c.RemoteStore == nil || c.Snapshots.Key == "") {
		return errors.New("ShareNames needs a RemoteStore, and the Snapshots.Key that all the machines have")
	}
	if min(c.MaxCopyOut, c.MaxCache, c.MaxUnsaved) < 0 {
		return errors.New("MaxCopyOut, MaxCache and MaxUnsaved cannot be negative")
	}
	for name, length := range map[string]time.Duration{
		"KillGrace": c.KillGrace, "LeaseTime": c.LeaseTime, "KeepWarm": c.KeepWarm, "SaveTimeout": c.SaveTimeout, "VolumeInterval": c.VolumeInterval,
		"UnsavedGrace": c.UnsavedGrace, "CollectInterval": max(0, c.CollectInterval),
	} {
		if length != 0 && length < time.Millisecond { // as when seconds were meant
			return fmt.Errorf("%s is %v, and must be zero or at least a millisecond", name, length)
		}
	}
	if c.Snapshots.Retention < 0 {
		return errors.New("Snapshots.Retention cannot be negative")
	}
	return nil
}

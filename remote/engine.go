package remote

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"runtime"
	"slices"

	"github.com/sandbox/sandbox/internal/proto/via"
	"github.com/sandbox/sandbox/internal/text/printable"
	"github.com/sandbox/sandbox/provider"
)

// An engine is one of a machine's engines. It is a [provider.Provider], a [provider.Salvager] and a [provider.Relayed].
type engine struct {
	*machine
	name      string
	isolation provider.Isolation
}

func (e *engine) Name() string                  { return e.name }
func (e *engine) Isolation() provider.Isolation { return e.isolation }

var noBinds = provider.Obstacle{
	Reason: "the sandbox is on another machine, which cannot see this one's directories",
	Remedy: "use a workspace, or copy the files in",
}

// lostByDistance has the features that a far engine may have for its own machine, but not for the near side.
var lostByDistance = map[provider.Feature]provider.Obstacle{
	provider.Binds: noBinds, provider.BindEvents: noBinds, provider.BindSockets: noBinds,
	provider.CopyOnWrite: {Reason: "each tree is copied to the other machine, the first time that it is mounted"},
	provider.LazyMemory:  {Reason: "a memory image is copied whole to the other machine"},
	provider.Outlive: {
		Reason: "a sandbox on another machine cannot be adopted", Remedy: "run the owner on that machine",
	},
}

// Probe asks the far side.
func (e *engine) Probe(ctx context.Context, _ provider.Dirs) (provider.Capabilities, error) {
	var probed via.Probed
	if err := e.ask(ctx, via.CallProbe, e.name, &probed); err != nil {
		return provider.Capabilities{}, err
	}
	if probed.Obstacle != nil {
		obstacle := printableObstacle(*probed.Obstacle)
		obstacle.Reason = e.explain(errors.New(obstacle.Reason)).Error()
		return provider.Capabilities{}, &obstacle
	}
	far := probed.Capabilities
	caps := provider.Capabilities{
		Remote: true, Arch: printable.Line(far.Arch), Version: printable.Line(far.Version),
		Persistence: min(far.Persistence, provider.Memory), NoMorePersistence: printableObstacle(far.NoMorePersistence),
		Missing: maps.Clone(lostByDistance), NoMemoryWithContainers: printableObstacle(far.NoMemoryWithContainers),
	}
	for feature, obstacle := range far.Missing {
		caps.Missing[feature] = cmp.Or(caps.Missing[feature], printableObstacle(obstacle))
	}
	caps.Features = slices.DeleteFunc(far.Features, func(f provider.Feature) bool {
		_, isLost := lostByDistance[f]
		return isLost || f == provider.WasmImages || printable.Line(string(f)) != string(f)
	})
	if caps.Persistence == provider.Memory && runtime.GOOS != "linux" {
		caps.Persistence = provider.Filesystem
		caps.NoMorePersistence = provider.Obstacle{
			Reason: "this system has no tmpfs, in which a memory image could wait to be encrypted",
		}
	}
	return caps, nil
}

func printableObstacle(o provider.Obstacle) provider.Obstacle {
	return provider.Obstacle{Reason: printable.Line(o.Reason), Remedy: printable.Line(o.Remedy)}
}

// Start sends the far side what it lacks of the sandbox's trees, and has it start the engine.
func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	s, err := e.open(ctx)
	if err != nil {
		return nil, err
	}
	i := &instance{
		session: s, id: via.Sandbox{ID: cfg.ID, Engine: e.name}, dirs: cfg.Dirs,
		memoryLimit: cfg.Limits.Memory, done: make(chan struct{}),
	}
	if i.record, err = writeRecord(cfg); err != nil {
		e.keep(s)
		return nil, err
	}
	if err := i.start(ctx, cfg); err != nil {
		i.end(false)
		return nil, err
	}
	return i, nil
}

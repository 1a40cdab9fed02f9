package core_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/wasm"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A fakeEngine declares what it is told to, and records what it is asked.
type fakeEngine struct {
	name      string
	isolation sandbox.Isolation
	caps      provider.Capabilities
	probeErr  error
	startErr  error
	processes provider.Processes
	tracing   provider.Tracing

	probes, starts, reclaims atomic.Int32
	last                     atomic.Pointer[fakeInstance]
	config                   atomic.Pointer[provider.Config]
}

func newFake(isolation sandbox.Isolation, features ...sandbox.Feature) *fakeEngine {
	features = append(features, provider.OCIImages, provider.DirImages)
	return &fakeEngine{name: "fake-" + isolation.String(), isolation: isolation,
		caps: provider.Capabilities{Features: features}}
}

func (f *fakeEngine) Name() string                 { return f.name }
func (f *fakeEngine) Isolation() sandbox.Isolation { return f.isolation }

func (f *fakeEngine) Probe(context.Context, provider.Dirs) (provider.Capabilities, error) {
	f.probes.Add(1)
	return f.caps, f.probeErr
}

func (f *fakeEngine) Start(_ context.Context, cfg provider.Config) (provider.Instance, error) {
	f.starts.Add(1)
	f.config.Store(&cfg)
	if f.startErr != nil {
		return nil, f.startErr
	}
	instance := &fakeInstance{processes: f.processes, tracing: f.tracing}
	instance.lifetime, instance.end = context.WithCancelCause(context.Background())
	if guest, ok := f.processes.(*stubbornGuest); ok {
		guest.lifetime = instance.lifetime
	}
	if instance.processes == nil {
		instance.processes = noProcesses{}
	}
	f.last.Store(instance)
	return instance, nil
}

func (f *fakeEngine) Reclaim(context.Context, provider.Dirs) error {
	f.reclaims.Add(1)
	return nil
}

type fakeInstance struct {
	processes provider.Processes
	tracing   provider.Tracing
	lifetime  context.Context
	end       context.CancelCauseFunc
	memory    atomic.Int64
}

type noProcesses struct{ provider.Processes }

func (noProcesses) List(context.Context) ([]provider.ProcessInfo, error) { return nil, nil }

func (i *fakeInstance) Usage() provider.Usage                       { return provider.Usage{Memory: i.memory.Load()} }
func (*fakeInstance) DiskUsage(context.Context) (int64, error)      { return 0, nil }
func (*fakeInstance) Resize(context.Context, provider.Limits) error { return nil }

func (i *fakeInstance) Info() provider.Info           { return provider.Info{Dir: "/", Tracing: i.tracing} }
func (i *fakeInstance) Processes() provider.Processes { return i.processes }
func (*fakeInstance) Files(string) provider.Files     { return nil }
func (i *fakeInstance) Done() <-chan struct{}         { return i.lifetime.Done() }
func (i *fakeInstance) Err() error                    { return context.Cause(i.lifetime) }

func (i *fakeInstance) Close() error {
	i.end(errors.Join(provider.ErrDead, errors.New("closed")))
	return nil
}

func open(t *testing.T, cfg sandbox.Config, engines ...*fakeEngine) *sandbox.Manager {
	t.Helper()
	for _, e := range engines {
		cfg.Providers = append(cfg.Providers, e)
	}
	if cfg.StateDir == "" {
		cfg.StateDir = t.TempDir()
	}
	cfg.NoConnect = true // a sandbox that listens would keep synctest's clock from moving
	m, err := sandbox.Open(t.Context(), cfg)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, m.Close()) })
	return m
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// openHello returns a manager whose default image has the command "hello".
func openHello(t *testing.T, cfg sandbox.Config) *sandbox.Manager {
	cfg.Providers = []sandbox.Provider{wasm.New(wasm.Options{})}
	cfg.DefaultImage = "testdata/hello.wasm"
	return open(t, cfg)
}

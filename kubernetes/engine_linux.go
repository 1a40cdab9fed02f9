package kubernetes

import (
	"context"
	"errors"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/engine/image"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/provider"
)

type engine struct {
	opts Options

	mu        sync.Mutex
	connected *cluster // nil until the credentials have been read
	swept     time.Time
}

func newProvider(opts Options) provider.Provider { return &engine{opts: opts} }

func (e *engine) Name() string                  { return e.opts.name() }
func (e *engine) Isolation() provider.Isolation { return e.opts.Isolation }

func (e *engine) cluster() (_ *cluster, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.connected == nil {
		e.connected, err = newCluster(e.opts)
	}
	return e.connected, err
}

func (e *engine) Start(ctx context.Context, cfg provider.Config) (provider.Instance, error) {
	c, err := e.cluster()
	if err != nil {
		return nil, err
	}
	e.sweepIfDue(c)
	img, pinned, err := image.Pin(ctx, cfg, e.opts.Repository)
	if err != nil {
		return nil, err
	}
	wanted := e.opts.newPod(cfg, pinned)
	n, err := e.startPod(ctx, c, wanted, cfg)
	if err != nil {
		return nil, err
	}

	l := c.openLink(wanted.Name, e.opts.Patience)
	info, env := img.Settle(cfg)
	if e.opts.Isolation == provider.UserKernel {
		info.Caveats = append(info.Caveats, "Whether files keep their extended attributes and capabilities is up to the node's runtime.")
	}
	inst, err := agent.Connect(ctx, l, agent.Options{
		Info: info, Env: env, Limits: cfg.Limits, Observe: cfg.Observe, FindHoles: e.opts.Isolation != provider.Container,
		Prepare: func(ctx context.Context, inst *agent.Instance) error {
			return inst.CopyLayer(ctx, 0, "/", cfg.BaseSource)
		},
		Stop: func() error { return l.stop(n.isWanted()) },
	})
	if err != nil {
		return nil, err
	}
	return instance{inst}, nil
}

// startPod returns once its containers run. After a failure, a note remains if the Pod may.
func (e *engine) startPod(ctx context.Context, c *cluster, wanted *corev1.Pod, cfg provider.Config) (note, error) {
	n := note{
		Version: noteVersion, Protocol: wire.Version,
		Server: c.config.Host, Namespace: c.namespace, Pod: wanted.Name, Patience: e.opts.Patience, KeepMark: cfg.KeepMark,
	}
	if err := n.write(cfg.Dirs); err != nil {
		return n, err
	}
	created, err := c.create(ctx, wanted, false)
	if isRefusal(err) {
		// An earlier attempt may have been stored. But a note would stay for good if deleting is refused too.
		_ = c.remove(ctx, wanted.Name)
		return n, errors.Join(err, n.remove(cfg.Dirs))
	}
	if err == nil {
		err = checkUnaltered(wanted, created)
	}
	if err == nil {
		err = c.awaitRunning(ctx, created, e.opts)
	}
	return n, err
}

// An instance is a [provider.Saver] and a [provider.RemoteMeter] too.
type instance struct{ *agent.Instance }

func (i instance) Mount(ctx context.Context, n int, m provider.Mount) error {
	return i.CopyLayer(ctx, n, m.Guest, m.Source)
}

func (i instance) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := i.WalkLayer(ctx, n, w); err != nil {
			return err
		}
	}
	return nil
}

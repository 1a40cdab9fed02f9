package kubernetes

import (
	"cmp"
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

// An engine implements [provider.Provider].
type engine struct {
	opts Options

	// mu guards the fields below.
	mu        sync.Mutex
	connected *cluster // nil until the credentials have been read
	lastSweep time.Time
	// userNamespaces is what the probe found, if the options leave that open.
	userNamespaces *bool
}

func newProvider(opts Options) provider.Provider { return &engine{opts: opts} }

func (e *engine) Name() string                  { return e.opts.name() }
func (e *engine) Isolation() provider.Isolation { return e.opts.Isolation }

// cluster returns the client, and reads the credentials the first time.
func (e *engine) cluster() (_ *cluster, err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.connected == nil {
		e.connected, err = newCluster(e.opts)
	}
	return e.connected, err
}

// podOptions returns the options, with what the probe has found filled in.
func (e *engine) podOptions() Options {
	e.mu.Lock()
	defer e.mu.Unlock()
	opts := e.opts
	opts.UserNamespaces = cmp.Or(opts.UserNamespaces, e.userNamespaces)
	return opts
}

// Start creates a Pod, waits for it to run, and connects to its agent. After a failure, Reclaim deletes the Pod.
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
	opts := e.podOptions()
	wanted := opts.newPod(cfg, pinned)
	record, err := e.startPod(ctx, c, wanted, cfg)
	if err != nil {
		return nil, err
	}

	l := c.openLink(wanted.Name, e.opts.Patience)
	info, env := img.Settle(cfg)
	if e.opts.Isolation == provider.UserKernel {
		info.Caveats = append(info.Caveats,
			"Whether files keep their extended attributes and capabilities is up to the node's runtime.")
	}
	if opts.Isolation == provider.Container && !opts.hasUserNamespace() {
		info.Caveats = append(info.Caveats, nodesRootCaveat)
	}
	i := &instance{cluster: c, pod: wanted.Name, opts: opts, limits: cfg.Limits}
	i.dirs, i.longest = cfg.Dirs, cfg.Outlive
	err = i.connect(ctx, l, record, agent.Options{
		Info: info, Env: env, Limits: cfg.Limits, Observe: cfg.Observe,
		Prepare: func(ctx context.Context, inst *agent.Instance) error {
			return inst.CopyLayer(ctx, 0, "/", cfg.BaseSource)
		},
	})
	if err != nil {
		return nil, err
	}
	return i, nil
}

// connect sets i.Instance once the agent behind l answers.
func (i *instance) connect(ctx context.Context, l *link, record podRecord, opts agent.Options) (err error) {
	opts.FindHoles = i.opts.Isolation != provider.Container
	opts.Stop = func() error { return l.stop(i.isLetGo.Load() || record.hasFilesToSave()) }
	i.Instance, err = agent.Connect(ctx, l, opts)
	return err
}

// startPod records a Pod, creates it, and returns once its containers run. After a failure, the record stays if the
// Pod may exist.
func (e *engine) startPod(ctx context.Context, c *cluster, wanted *corev1.Pod, cfg provider.Config) (podRecord, error) {
	record := podRecord{
		Version: recordVersion, Protocol: wire.Version,
		Server: c.config.Host, Namespace: c.namespace, Pod: wanted.Name,
		OwnerTimeout: e.opts.Patience + cfg.Outlive, Outlive: cfg.Outlive, KeepMark: cfg.KeepMark,
	}
	if err := record.write(cfg.Dirs); err != nil {
		return record, err
	}
	created, err := c.create(ctx, wanted, false)
	if isRefusal(err) {
		// An earlier attempt may have created the Pod. The deletion's result is ignored, since the record would stay
		// for good if deleting is refused too.
		_ = c.remove(ctx, wanted.Name)
		return record, errors.Join(err, removeRecord(cfg.Dirs))
	}
	if err != nil {
		return record, err
	}
	if err := checkUnaltered(wanted, created); err != nil {
		return record, err
	}
	return record, c.awaitRunning(ctx, created, e.opts)
}

// An instance is a running Pod. Beside what it embeds, it is a [provider.Saver] and a [provider.RemoteMeter].
type instance struct {
	*agent.Instance
	cluster *cluster
	pod     string
	opts    Options
	// limits change only in Resize.
	limits provider.Limits
	outliving
}

// Mount copies a tree into the Pod, which may not mount anything.
func (i *instance) Mount(ctx context.Context, n int, m provider.Mount) error {
	return i.CopyLayer(ctx, n, m.Guest, m.Source)
}

// Changes writes the changes in each of the given layers.
func (i *instance) Changes(ctx context.Context, layers map[int]provider.TreeWriter) error {
	for n, w := range layers {
		if err := i.WalkLayer(ctx, n, w); err != nil {
			return err
		}
	}
	return nil
}

package kubernetes

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandbox/sandbox/internal/engine/agent"
	"github.com/sandbox/sandbox/internal/proto/wire"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

// Nothing on the host watches a Pod once its owner has gone. So the owner renews the terms for as long as it lives, in
// a file and in the agent. If the renewals stop, the file says when the owner went, and the agent stops the workload
// at the end of the terms. The Pod then keeps its files for [Options.Patience], as after any owner's death.

// renewInterval is the longest time between two renewals, and so the most by which the terms end late.
const renewInterval = 5 * time.Second

// termsPath returns the file that holds a Pod's podTerms, for as long as it is to outlive its owner.
func termsPath(dirs provider.Dirs) string { return filepath.Join(dirs.Work, "terms.json") }

type podTerms struct {
	provider.Terms
	Renewed time.Time `json:"renewed"`
}

// outliving is the part of an instance that renews its terms.
type outliving struct {
	dirs provider.Dirs
	// longest is the [provider.Config.Outlive] that the Pod was made with, and will not wait beyond.
	longest time.Duration
	// isLetGo says that the end of the instance is to leave the guest running.
	isLetGo atomic.Bool

	// mu is held for each renewal, and guards terms and isRenewing.
	mu         sync.Mutex
	terms      provider.Terms
	isRenewing bool
}

// SetTerms implements [provider.Outliver].
func (i *instance) SetTerms(ctx context.Context, terms provider.Terms) error {
	if terms.For > i.longest {
		return fmt.Errorf("%w: the Pod was made to outlive its owner by %v at most", provider.ErrIncompatible, i.longest)
	}
	i.mu.Lock()
	defer i.mu.Unlock()
	i.terms = terms
	if !i.isRenewing {
		i.isRenewing = true
		go i.keepRenewing()
	}
	return i.renewLocked(ctx)
}

// renewLocked counts the terms from now.
func (i *instance) renewLocked(ctx context.Context) error {
	if i.terms.For == 0 {
		os.Remove(termsPath(i.dirs))
		return i.Outlive(ctx, wire.Outliving{IsOn: true})
	}
	now := time.Now()
	text, err := json.Marshal(podTerms{i.terms, now})
	if err != nil {
		return err
	}
	if err := hostfs.WriteFile(termsPath(i.dirs), text); err != nil {
		return err
	}
	stopIn := i.terms.End(now.Add(renewInterval)).Sub(now)
	return i.Outlive(ctx, wire.Outliving{IsOn: true, StopIn: max(stopIn, time.Millisecond)})
}

// keepRenewing runs until the instance ends.
func (i *instance) keepRenewing() {
	ticker := time.NewTicker(renewInterval / 2)
	defer ticker.Stop()
	for {
		select {
		case <-i.Done():
			return
		case <-ticker.C:
		}
		ctx, cancel := context.WithTimeout(context.Background(), renewInterval/2)
		i.mu.Lock()
		if i.Err() == nil {
			_ = i.renewLocked(ctx) // while the Pod cannot be reached, it has no owner either
		}
		i.mu.Unlock()
		cancel()
	}
}

// Detach implements [provider.Outliver].
func (i *instance) Detach() {
	i.isLetGo.Store(true)
	i.Close()
}

// Close ends the instance, and returns after its last renewal.
func (i *instance) Close() error {
	err := i.Instance.Close()
	i.mu.Lock()
	defer i.mu.Unlock()
	if !i.isLetGo.Load() {
		os.Remove(termsPath(i.dirs))
	}
	return err
}

// Unowned implements [provider.Adopter]. It does not ask the cluster, so only Adopt finds that a Pod has ended early.
func (*engine) Unowned(dirs provider.Dirs) provider.Unowned {
	var terms podTerms
	text, err := os.ReadFile(termsPath(dirs))
	if err != nil || json.Unmarshal(text, &terms) != nil {
		return provider.Unowned{}
	}
	until := terms.End(terms.Renewed.Add(renewInterval))
	return provider.Unowned{Since: terms.Renewed, Until: until, IsRunning: time.Now().Before(until)}
}

// Adopt implements [provider.Adopter].
func (e *engine) Adopt(ctx context.Context, cfg provider.Config, info provider.Info) (provider.Instance, error) {
	text, err := os.ReadFile(recordPath(cfg.Dirs))
	if err != nil {
		return nil, err
	}
	record, err := parseRecord(text)
	if err != nil {
		return nil, err
	}
	c, err := e.clusterOf(ctx, record, cfg.Dirs)
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, e.opts.Patience)
	defer cancel()
	l := c.openLink(record.Pod, e.opts.Patience)
	i := &instance{cluster: c, pod: record.Pod, opts: e.podOptions(), limits: cfg.Limits}
	i.dirs, i.longest = cfg.Dirs, record.Outlive
	i.isLetGo.Store(true)
	if err := i.connect(ctx, l, record, agent.Options{Info: info, Adopted: true, Observe: cfg.Observe}); err != nil {
		if cause := l.whyPodEnded(ctx); cause != nil {
			return nil, errors.Join(provider.ErrDead, cause)
		}
		return nil, err
	}
	i.isLetGo.Store(false)
	return i, nil
}

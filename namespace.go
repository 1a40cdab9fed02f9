package sandbox

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/snapshot"
)

// DefaultNamespace is that of the manager which [Open] returns.
const DefaultNamespace = "default"

// A namespace is one tenant's names, snapshots, volumes and logs. It shares no stored
// byte with another, so nothing of it can be guessed from outside.
type namespace struct {
	name    string
	catalog *catalog.Catalog
	store   func() (*snapshot.Store, error)
	remote  func() snapshot.Remote // yields nil if there is none
	logs    *audit.Store           // nil if there are none

	// hasChanged says that the store may have become due for a collection, and isTidying that a
	// goroutine is looking into that.
	hasChanged, isTidying atomic.Bool
}

// In returns the manager as one tenant sees it. Names, snapshots, volumes and logs
// are apart in each namespace; all else, Close included, is shared.
func (m *Manager) In(name string) (*Manager, error) { return m.in(name) }

func (s *shared) in(name string) (*Manager, error) {
	if err := catalog.CheckName(name); err != nil {
		return nil, invalid("namespace", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.namespaces[name] == nil {
		space, err := s.newNamespace(name)
		if err != nil {
			return nil, invalid("config", err)
		}
		s.namespaces[name] = space
	}
	return &Manager{s, s.namespaces[name]}, nil
}

func (s *shared) storesDir() string { return filepath.Join(s.state.Path, "namespaces") }

func (s *shared) newNamespace(name string) (*namespace, error) {
	dir, opts := filepath.Join(s.storesDir(), catalog.FileName("in", name)), s.cfg.Snapshots
	space := &namespace{
		name:   name,
		store:  sync.OnceValues(func() (*snapshot.Store, error) { return snapshot.Open(dir, opts) }),
		remote: sync.OnceValue(func() snapshot.Remote { return s.cfg.RemoteStore(name) }),
	}
	if s.logs != nil {
		space.logs = handle.Behind(s.logs).Sub(name)
	}
	var err error
	space.catalog, err = catalog.New(dir, catalog.Options{
		Key: opts.Key, MaxSize: opts.MaxSize, Progress: opts.Progress,
		OnChange: func() {
			space.hasChanged.Store(true)
			s.wake()
		},
	})
	return space, err
}

// storedNamespaces opens each namespace that has a store in the state directory.
func (s *shared) storedNamespaces() (all []*namespace, _ error) {
	entries, _ := os.ReadDir(s.storesDir()) // there may be none yet
	var errs []error
	for _, entry := range entries {
		m, err := s.in(catalog.NameIn("in", entry.Name()))
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", entry.Name(), err))
			continue
		}
		all = append(all, m.space)
	}
	return all, errors.Join(errs...)
}

func (s *shared) openNamespaces() []*namespace {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.namespaces))
}

// Snapshots returns the store in which this namespace's snapshots are.
func (m *Manager) Snapshots() (*snapshot.Store, error) {
	if m.lifetime != nil && m.lifetime.Err() != nil { // lifetime is nil while Open recovers
		return nil, errManagerClosed
	}
	return m.space.store()
}

// A nameLock is the sole right to a name. A rollback passes it from one sandbox to the next.
type nameLock struct {
	*catalog.Claim
	others atomic.Int32
}

func (c *nameLock) release() {
	if c != nil && c.others.Add(-1) < 0 {
		c.Release()
	}
}

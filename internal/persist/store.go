package persist

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/sandbox/sandbox/internal/capacity"
	"github.com/sandbox/sandbox/internal/description"
	"github.com/sandbox/sandbox/internal/engine"
	"github.com/sandbox/sandbox/internal/errs"
	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/telemetry"
	"github.com/sandbox/sandbox/provider"
	"github.com/sandbox/sandbox/snapshot"
)

// Options set up a Store.
type Options struct {
	State     *state.Dir
	Engines   engine.Set
	Budget    *capacity.Budget
	Telemetry *telemetry.Recorder
	Logger    *slog.Logger
	Retention Retention

	// These are the public Config's fields of those names. RemoteStore may return nil.
	Snapshots   snapshot.Options
	RemoteStore func(namespace string) snapshot.Remote
	ShareNames  bool
	LeaseTime   time.Duration
	MemoryDir   string
	KeepWarm    time.Duration
	SaveTimeout time.Duration
	MaxCopyOut  int64
	// SaveInterval is how often a running sandbox's volumes are saved.
	SaveInterval time.Duration
	// NameWait is how long to wait for a name that its holder is about to release.
	NameWait time.Duration

	// OnChange is called when a snapshot has been added to a namespace or deleted from it.
	OnChange func(*Namespace)
	// OnNameLost is called when this machine's lease on a shared name has run out. The sandbox that
	// [Sandbox.Holds] the name must be ended, before another machine can start its twin.
	OnNameLost func(lost *catalog.NameLock, cause error)
	// OnDeadOwner is called at the start of a sandbox's recovery, and OnRecovered at its end.
	OnDeadOwner func(context.Context, description.Listing, provider.Unowned)
	OnRecovered func(Recovery)
}

// A Store is safe for concurrent use.
type Store struct {
	opts         Options
	memoryCopies memoryCopies

	// mu guards namespaces.
	mu         sync.Mutex
	namespaces map[string]*Namespace
}

// New returns a Store. It reads nothing yet.
func New(opts Options) *Store {
	return &Store{opts: opts, namespaces: map[string]*Namespace{}}
}

// A Namespace is one tenant's names, volumes and snapshots. It shares no stored byte
// with another, so nothing of it can be guessed from outside. It is safe for concurrent use.
type Namespace struct {
	Name    string
	Catalog *catalog.Catalog
	// Snapshots returns the public form of Catalog.
	Snapshots func() (*snapshot.Store, error)
	// Remote returns the namespace's bucket, or nil.
	Remote func() snapshot.Remote

	store *Store
}

// Namespace returns the namespace of that name. It is the same value at each call.
func (s *Store) Namespace(name string) (*Namespace, error) {
	if err := catalog.CheckName(name); err != nil {
		return nil, errs.Invalid("namespace", err)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.namespaces[name] == nil {
		n, err := s.newNamespace(name)
		if err != nil {
			return nil, errs.Invalid("config", err)
		}
		s.namespaces[name] = n
	}
	return s.namespaces[name], nil
}

func (s *Store) namespacesDir() string { return filepath.Join(s.opts.State.Path, "namespaces") }

func (s *Store) newNamespace(name string) (_ *Namespace, err error) {
	dir := filepath.Join(s.namespacesDir(), catalog.FileName("in", name))
	opts := s.opts.Snapshots
	n := &Namespace{
		Name:   name,
		Remote: sync.OnceValue(func() snapshot.Remote { return s.opts.RemoteStore(name) }),
		store:  s,
	}
	bucket := func() catalog.Remote { return n.Remote() }
	n.Snapshots = sync.OnceValues(func() (*snapshot.Store, error) {
		store, err := snapshot.Open(dir, opts)
		if err == nil {
			handle.Value(store).Bucket = bucket
		}
		return store, err
	})
	n.Catalog, err = catalog.New(dir, catalog.Options{
		Key: opts.Key, MaxSize: opts.MaxSize, Progress: opts.Progress,
		OnChange: func() { s.opts.OnChange(n) },
	})
	if err != nil {
		return nil, err
	}
	n.Catalog.Bucket = bucket
	return n, nil
}

// StoredNamespaces opens each namespace that has a directory.
func (s *Store) StoredNamespaces() (all []*Namespace, _ error) {
	entries, _ := os.ReadDir(s.namespacesDir()) // there may be none yet
	var failures []error
	for _, entry := range entries {
		n, err := s.Namespace(catalog.NameIn("in", entry.Name()))
		if err != nil {
			failures = append(failures, fmt.Errorf("%s: %w", entry.Name(), err))
			continue
		}
		all = append(all, n)
	}
	return all, errors.Join(failures...)
}

// OpenNamespaces returns those that this process has used.
func (s *Store) OpenNamespaces() []*Namespace {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.namespaces))
}

// DiskUsage estimates the bytes of the namespace's snapshots, their unpacked copies, and its remains.
func (n *Namespace) DiskUsage(ctx context.Context) (total int64, _ error) {
	err := n.Catalog.Do(ctx, func(t *catalog.Tx) (err error) {
		total, err = t.DiskUsage()
		return err
	})
	if err != nil {
		return 0, err
	}
	for _, r := range n.ListRemains(ctx) {
		total += r.Size
	}
	return total, ctx.Err()
}

// load finds a snapshot, and fetches it if only the bucket has it.
func (n *Namespace) load(ctx context.Context, t *catalog.Tx, id snapshot.ID) (catalog.Snapshot, error) {
	s, err := t.Use(string(id))
	if errors.Is(err, catalog.ErrNotFound) && n.Remote() != nil {
		return t.Pull(ctx, string(id), n.Remote())
	}
	return s, err
}

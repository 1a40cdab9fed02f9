// Package catalog is a snapshot store's directory: manifests over a forest of
// trees, their keys, the names that point at them, and the trees that are
// checked out. Package snapshot shows it to users, and package sandbox fills it.
package catalog

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"filippo.io/age"

	"github.com/sandbox/sandbox/internal/store/merkle"
	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/provider"
)

const (
	format = "sandbox snapshots 1"

	// DefaultRetention is how long after its last use a snapshot is kept.
	DefaultRetention = 30 * 24 * time.Hour

	defaultMaxSize = 64 << 30
	maxEntries     = 4 << 20

	manifestsDir = "manifests"
	headsDir     = "heads"
	checkoutsDir = "checkouts"
)

// These are exported by packages snapshot and sandbox.
var (
	ErrNotFound = errors.New("not found")
	ErrInUse    = errors.New("in use")
	ErrWrongKey = errors.New("wrong key")
)

// Options are those of snapshot.Options that the directory needs.
type Options struct {
	Key      string
	MaxSize  int64
	Progress func(provider.Progress)
	// OnChange, if set, is called when a snapshot has been added or deleted. It must not wait.
	OnChange func()
}

// A Catalog is safe for concurrent use, by several processes too.
type Catalog struct {
	dir     string
	objects *objects.Store
	limits  merkle.Limits
	report  func(provider.Progress)
	changed func()
	known   knownBundles

	// tallying guards bucketTallyFile within this process.
	tallying      sync.Mutex
	hasUsedBucket atomic.Bool

	mu      sync.Mutex
	claimed bool
	master  *age.X25519Identity // nil until it is needed
}

// New touches nothing on the disk.
func New(dir string, opts Options) (c *Catalog, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if opts.MaxSize < 0 {
		return nil, fmt.Errorf("the size limit %d is negative", opts.MaxSize)
	}
	c = &Catalog{
		dir: dir, objects: objects.New(filepath.Join(dir, "packs")), report: opts.Progress,
		known:  knownBundles{dir: filepath.Join(dir, "lists")},
		limits: merkle.Limits{Entries: maxEntries, Bytes: cmp.Or(opts.MaxSize, defaultMaxSize)},
	}
	c.known.master = c.masterKey
	if c.report == nil {
		c.report = func(provider.Progress) {}
	}
	c.changed = opts.OnChange
	if c.changed == nil {
		c.changed = func() {}
	}
	if opts.Key != "" {
		c.master, err = parseKey(opts.Key)
	}
	return c, err
}

// Claim makes the directory, and checks that it is a store.
func (c *Catalog) Claim() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.claimed {
		return nil
	}
	_, err := state.Claim(c.dir, format)
	for _, name := range []string{manifestsDir, headsDir, checkoutsDir} {
		if err == nil {
			err = os.MkdirAll(filepath.Join(c.dir, name), 0o700)
		}
	}
	c.claimed = err == nil
	return err
}

// A Tx is a time during which nothing is collected.
type Tx struct {
	*Catalog
	merkle.Forest
}

// Do runs work. Objects that it adds are kept only if it commits.
func (c *Catalog) Do(ctx context.Context, work func(*Tx) error) error {
	return c.within(ctx, c.objects.Begin, work)
}

func (c *Catalog) within(ctx context.Context, begin func(context.Context) (*objects.Session, error), work func(*Tx) error) error {
	if err := c.Claim(); err != nil {
		return err
	}
	session, err := begin(ctx)
	if err != nil {
		return err
	}
	defer session.Close()
	return work(&Tx{c, merkle.Forest{Session: session, Limits: c.limits}})
}

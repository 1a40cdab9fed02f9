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

// Public packages export these errors. ErrNotFound and ErrInUse are shared by several of them.
var (
	ErrNotFound = errors.New("sandbox: not found")
	ErrInUse    = errors.New("sandbox: in use")
	ErrWrongKey = errors.New("snapshot: wrong key")
)

// Options configure a catalog. The fields that snapshot.Options also has are documented there.
type Options struct {
	Key      string
	MaxSize  int64
	Progress func(provider.Progress)
	// OnChange, if set, is called when a snapshot has been added or deleted. It must not block.
	OnChange func()
}

// A Catalog is one snapshot store. It is safe for concurrent use, and several processes may open the same directory.
type Catalog struct {
	// Bucket may be set before the first use. It returns the remote store that names are shared through, or nil.
	// See arrival.go.
	Bucket func() Remote

	dir     string
	objects *objects.Store
	limits  merkle.Limits
	report  func(provider.Progress)
	changed func()
	known   knownBundles

	// tallyMu guards bucketTallyFile within this process.
	tallyMu sync.Mutex
	// hasUsedBucket says that this Catalog has written to a bucket.
	hasUsedBucket atomic.Bool

	// mu guards claimed and master.
	mu      sync.Mutex
	claimed bool
	master  *age.X25519Identity // nil until the master key is needed
}

// New returns the catalog in dir. It touches nothing on the disk.
func New(dir string, opts Options) (c *Catalog, err error) {
	if dir, err = filepath.Abs(dir); err != nil {
		return nil, err
	}
	if opts.MaxSize < 0 {
		return nil, fmt.Errorf("the size limit %d is negative", opts.MaxSize)
	}
	c = &Catalog{
		dir:     dir,
		objects: objects.New(filepath.Join(dir, "packs")),
		report:  opts.Progress,
		known:   knownBundles{dir: filepath.Join(dir, "lists")},
		limits:  merkle.Limits{Entries: maxEntries, Bytes: cmp.Or(opts.MaxSize, defaultMaxSize)},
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

// Dir returns the catalog's directory.
func (c *Catalog) Dir() string { return c.dir }

// Init makes the catalog's directory if need be, and checks that the directory is a snapshot store.
func (c *Catalog) Init() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.claimed {
		return nil
	}
	if _, err := state.InitDir(c.dir, format); err != nil {
		return err
	}
	for _, name := range []string{manifestsDir, headsDir, checkoutsDir} {
		if err := os.MkdirAll(filepath.Join(c.dir, name), 0o700); err != nil {
			return err
		}
	}
	c.claimed = true
	return nil
}

// A Tx is a catalog with an open session of its object store. Nothing is collected while a Tx is open.
type Tx struct {
	*Catalog
	merkle.Forest
}

// Do runs work in a Tx. The objects that work adds are kept only if it commits them.
func (c *Catalog) Do(ctx context.Context, work func(*Tx) error) error {
	return c.within(ctx, c.objects.Begin, work)
}

// within is like Do, with a session that begin starts.
func (c *Catalog) within(
	ctx context.Context, begin func(context.Context) (*objects.Session, error), work func(*Tx) error,
) error {
	if err := c.Init(); err != nil {
		return err
	}
	session, err := begin(ctx)
	if err != nil {
		return err
	}
	defer session.Close()
	return work(&Tx{c, merkle.Forest{Session: session, Limits: c.limits}})
}

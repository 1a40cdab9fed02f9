package audit

import (
	"cmp"
	"context"
	"crypto"
	"encoding/pem"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/handle"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// errorPrefix starts the text of this package's own sentinels.
const errorPrefix = "audit: "

// The errors of a [Store]. Test for them with [errors.Is].
var (
	// ErrNotFound reports an id that names no log in this store.
	ErrNotFound = catalog.ErrNotFound
	// ErrInUse reports a log that has a writer already.
	ErrInUse = catalog.ErrInUse
)

const (
	logSuffix = ".jsonl"
	// openDir has a lock file for each log that has not been closed.
	openDir = "open"

	minQuota         = 4 << 10
	defaultQuota     = 256 << 20
	defaultRetention = 30 * 24 * time.Hour
)

// Options configure a store.
type Options struct {
	// Signer has an Ed25519, ECDSA or RSA key, which may be in a KMS. It is called
	// concurrently, and each decision waits for it. The default is the [LocalKey]
	// in the store's file "key.pem".
	Signer crypto.Signer
	// Quota bounds the bytes that one run adds to a log, apart from its closing records.
	// The default is 256 MiB.
	Quota int64
	// Retention is how long a log is kept after its last record. The default is 30 days.
	Retention time.Duration
	// MaxTotal bounds the bytes of all logs, in all namespaces. Past it, a collection deletes the oldest
	// logs of the namespaces that hold more than an equal share, but none of a running or paused sandbox.
	// The default is 1 GiB, or four times Quota if that is more. If Retention is set, the default is no
	// bound, so that logs are kept for as long as was asked. A negative value is no bound either.
	MaxTotal int64

	_ [0]func() // Options is not comparable, so that it can gain fields of any type
}

// A Store is a directory of logs, which a manager writes. Several processes may share one. It needs no closing.
type Store struct {
	inner
	dir       string
	signer    signer
	quota     int64
	retention time.Duration
	// maxTotal is negative if there is no bound.
	maxTotal int64
	now      func() time.Time
	// open holds the *openLog of each log that this Store is writing, by id.
	open sync.Map
}

// inner lets this module's other packages reach a Store's keeper.
type inner = handle.To[keeper]

// Open returns the store in dir, for reading. Only a manager writes or deletes logs, and the manager's Audit method
// returns its store. Open fails unless the signer works.
func Open(dir string, opts Options) (_ *Store, err error) {
	s := &Store{
		dir:       dir,
		quota:     cmp.Or(opts.Quota, defaultQuota),
		retention: cmp.Or(opts.Retention, defaultRetention),
		now:       time.Now,
	}
	if s.quota < minQuota || s.retention < 0 {
		return nil, fmt.Errorf("the quota must be at least %d bytes, and the retention cannot be negative", minQuota)
	}
	s.maxTotal = opts.maxTotal(s.quota)
	if opts.Signer == nil {
		if opts.Signer, err = LocalKey(filepath.Join(dir, "key.pem")); err != nil {
			return nil, err
		}
	}
	if s.signer, err = newSigner(opts.Signer); err != nil {
		return nil, err
	}
	s.inner = handle.New(keeper{s})
	return s, nil
}

// PublicKey returns the store's public key in PEM, which is what a verifier needs.
func (s *Store) PublicKey() []byte {
	return pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: s.signer.der})
}

func (s *Store) path(id string) string { return filepath.Join(s.dir, id+logSuffix) }

func (s *Store) lockPath(id string) string { return filepath.Join(s.dir, openDir, id) }

// checkID fails with ErrNotFound unless id can name a log.
func checkID(id string) error {
	if !isID(id) {
		return fmt.Errorf("%w: log %.80q; an id is up to 64 small letters, digits and hyphens", ErrNotFound, id)
	}
	return nil
}

// lock takes the sole right to write the log id, which ends with the process at the latest.
func (s *Store) lock(id string) (*flock.Flock, error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	path := s.lockPath(id)
	lock, err := hostfs.TryLock(path)
	if errors.Is(err, fs.ErrNotExist) {
		if err := s.makeDirs(); err != nil {
			return nil, err
		}
		lock, err = hostfs.TryLock(path)
	}
	if err != nil {
		return nil, err
	}
	if lock == nil {
		return nil, fmt.Errorf("%w: log %s", ErrInUse, id)
	}
	return lock, nil
}

// makeDirs makes the store's directory and its openDir.
func (s *Store) makeDirs() error {
	if err := os.MkdirAll(filepath.Join(s.dir, openDir), 0o700); err != nil {
		return err
	}
	return hostfs.SyncDir(filepath.Dir(s.dir))
}

// Info describes a log.
type Info struct {
	ID   string `json:"id"`
	Size int64  `json:"size"`
	// Changed is when the log got its last record.
	Changed time.Time `json:"changed"`
}

// List describes the logs, the least recently changed first.
func (s *Store) List(ctx context.Context) (all []Info, _ error) {
	entries, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), logSuffix); ok && entry.Type().IsRegular() && ctx.Err() == nil {
			if info, err := entry.Info(); err == nil { // otherwise the log has just been deleted
				all = append(all, Info{id, info.Size(), info.ModTime()})
			}
		}
	}
	slices.SortStableFunc(all, func(a, b Info) int { return a.Changed.Compare(b.Changed) })
	return all, cmp.Or(err, ctx.Err())
}

package state

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"time"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox/internal/store/cache"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	lockSuffix = ".lock"
	// In version 2 a journal may have secrets that a salvage must look for.
	leaseVersion = 2

	runningDir = "sandboxes"
	unsavedDir = "unsaved"
)

var validID = regexp.MustCompile(`^[a-z2-7]{20}$`)

// A Lease is the ownership of one sandbox's directory. It is a file lock, so it
// ends with the process that holds it.
type Lease struct {
	ID     string
	Record Record
	Dirs   provider.Dirs

	dir  string
	lock *flock.Flock
}

// A Record says what a lease is for. It is written before anything is created.
type Record struct {
	// Version covers all in the lease's directory, since a later release may share the state. It is set by Acquire.
	Version  int    `json:"version"`
	Provider string `json:"provider"`
	// MemoryDir, if set, is where the lease has a directory in memory.
	MemoryDir string `json:"memoryDir,omitzero"`
	// Snapshot, if set, is one in Namespace that is to go with the lease.
	Snapshot  string `json:"snapshot,omitzero"`
	Namespace string `json:"namespace,omitzero"`
}

func (d *Dir) leases() string {
	if d.isUnsaved {
		return filepath.Join(d.Path, unsavedDir)
	}
	return filepath.Join(d.Path, runningDir)
}

// Acquire takes a lease under a new id.
func (d *Dir) Acquire(record Record) (*Lease, error) {
	for {
		lease, err := d.tryLock(strings.ToLower(rand.Text()[:20]))
		if err != nil {
			return nil, err
		}
		if lease == nil {
			continue // another process took the new lock for an abandoned one
		}
		lease.Record, lease.Record.Version = record, leaseVersion
		if err := lease.create(); err != nil {
			return nil, errors.Join(err, lease.Remove())
		}
		return lease, nil
	}
}

// tryLock returns nil if the lease has another owner, or has just been removed.
func (d *Dir) tryLock(id string) (*Lease, error) {
	dir := filepath.Join(d.leases(), id)
	lock, err := hostfs.TryLock(dir + lockSuffix)
	if lock == nil {
		return nil, err
	}
	dirs := provider.Dirs{Work: filepath.Join(dir, "work"), Cache: d.Cache, State: d.Path}
	return &Lease{ID: id, Dirs: dirs, dir: dir, lock: lock}, nil
}

func (l *Lease) recordPath() string { return filepath.Join(l.dir, "record.json") }

func (l *Lease) create() error {
	data, err := json.Marshal(l.Record)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(l.Dirs.Work, 0o700); err != nil {
		return err
	}
	if err := hostfs.WriteFile(l.recordPath(), data); err != nil || l.Record.MemoryDir == "" {
		return err
	}
	return os.Mkdir(l.Memory(), 0o700)
}

// Sync makes the lease outlast a power cut, with its hold on the cache. It does not cover what is inside Dirs.Work.
func (l *Lease) Sync() error {
	record, err := os.OpenFile(l.recordPath(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	return errors.Join(
		record.Sync(),
		record.Close(),
		hostfs.SyncDir(l.dir),
		hostfs.SyncDir(filepath.Dir(l.dir)),
		hostfs.SyncDir(l.Dirs.State),
		cache.Sync(l.Dirs.Cache, l.Dirs.Work),
	)
}

// Memory is the lease's private directory in Record.MemoryDir.
func (l *Lease) Memory() string { return filepath.Join(l.Record.MemoryDir, "sandbox-"+l.ID) }

func (l *Lease) removeMemory() error {
	if l.Record.MemoryDir == "" {
		return nil
	}
	// Anybody may have taken the name, since the place is shared.
	if info, err := os.Lstat(l.Memory()); err != nil || !info.IsDir() || makePrivate(l.Memory()) != nil {
		return nil //nolint:nilerr // there is nothing of ours
	}
	return hostfs.RemoveAll(l.Memory())
}

// Abandoned takes over each lease whose owner has gone. One whose owner got no
// further than its lock has an empty Record.
func (d *Dir) Abandoned() iter.Seq2[*Lease, error] {
	return func(yield func(*Lease, error) bool) {
		entries, err := os.ReadDir(d.leases())
		if err := cmp.Or(checkFormat(d.Path, format), err); err != nil {
			yield(nil, err)
			return
		}
		for _, entry := range entries {
			id, isLock := strings.CutSuffix(entry.Name(), lockSuffix)
			if !isLock {
				continue
			}
			if lease, err := d.adopt(id); (lease != nil || err != nil) && !yield(lease, err) {
				return
			}
		}
	}
}

// Await takes over one lease, whose owner has died, once nobody else is clearing it up.
func (d *Dir) Await(ctx context.Context, id string) (*Lease, error) {
	if !validID.MatchString(id) {
		return nil, fmt.Errorf("%.40q is not a sandbox's id", id)
	}
	for {
		if lease, err := d.adopt(id); lease != nil || err != nil {
			return lease, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}
}

func (d *Dir) isOwned(id string) bool {
	lock := flock.New(filepath.Join(d.leases(), id+lockSuffix), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	isFree, _ := lock.TryRLock() // one that has just gone was owned to the end
	return !isFree
}

func (d *Dir) adopt(id string) (*Lease, error) {
	lease, err := d.tryLock(id)
	for lease == nil && err == nil && !d.isOwned(id) { // a listing had it for a moment
		lease, err = d.tryLock(id)
	}
	if lease == nil {
		return nil, err
	}
	data, err := os.ReadFile(lease.recordPath())
	if json.Valid(data) { // a power cut may have torn it, and then the lease's notes say what it was for
		err = json.Unmarshal(data, &lease.Record)
	}
	if found := lease.Record.Version; found > leaseVersion {
		err = fmt.Errorf("%w: it has version %d, and this release reads up to %d; upgrade", errors.ErrUnsupported, found, leaseVersion)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		lease.Abandon()
		return nil, fmt.Errorf("%s: %w", lease.recordPath(), err)
	}
	return lease, nil
}

// Remove deletes the directory and ends the lease. What cannot be deleted is
// left abandoned, for a later attempt.
func (l *Lease) Remove() error {
	err := l.removeMemory()
	if err == nil {
		err = hostfs.RemoveAll(l.dir)
	}
	if err != nil {
		l.Abandon()
		return err
	}
	cache.Drop(l.Dirs)
	hostfs.RemoveLock(l.lock)
	return nil
}

// Abandon ends the lease and keeps the directory.
func (l *Lease) Abandon() { _ = l.lock.Unlock() }

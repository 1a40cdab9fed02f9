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
	// leaseVersion is the version that is written. From version 2, a journal may have secrets that a salvage must
	// look for.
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
	// Version is that of everything in the lease's directory, since a later release may share the state directory.
	// Acquire sets it.
	Version  int    `json:"version"`
	Provider string `json:"provider"`
	// Via is that of a provider which is a [provider.Relayed].
	Via string `json:"via,omitzero"`
	// MemoryDir, if set, is a directory in memory in which the lease has a subdirectory. See [Lease.Memory].
	MemoryDir string `json:"memoryDir,omitzero"`
	// Snapshot, if set, is a snapshot in Namespace that is to be deleted with the lease.
	Snapshot  string `json:"snapshot,omitzero"`
	Namespace string `json:"namespace,omitzero"`
}

// leases returns the directory that holds the leases' directories and lock files.
func (d *Dir) leases() string {
	if d.isUnsaved {
		return filepath.Join(d.Path, unsavedDir)
	}
	return filepath.Join(d.Path, runningDir)
}

// Acquire takes a lease under a new id, and creates its directory with record in it.
func (d *Dir) Acquire(record Record) (*Lease, error) {
	for {
		lease, err := d.tryLock(strings.ToLower(rand.Text()[:20]))
		if err != nil {
			return nil, err
		}
		if lease != nil { // or else another process mistook the new lock file for an abandoned lease
			return lease.begin(record)
		}
	}
}

// AcquireAs is like Acquire, under an id that another state directory has given out.
func (d *Dir) AcquireAs(ctx context.Context, id string, record Record) (*Lease, error) {
	lease, err := d.Await(ctx, id)
	if err != nil {
		return nil, err
	}
	if _, err := os.Lstat(lease.dir); !errors.Is(err, fs.ErrNotExist) {
		lease.Abandon()
		return nil, fmt.Errorf("%s: %w", lease.dir, cmp.Or(err, fs.ErrExist))
	}
	return lease.begin(record)
}

// begin returns l with its directories made, or else removes it.
func (l *Lease) begin(record Record) (*Lease, error) {
	l.Record = record
	l.Record.Version = leaseVersion
	if err := l.create(); err != nil {
		removeErr := l.Remove()
		return nil, errors.Join(err, removeErr)
	}
	return l, nil
}

// IsID reports whether text has the form of a lease's id.
func IsID(text string) bool { return validID.MatchString(text) }

// tryLock locks the lease id, without reading its record. It returns nil if the lease has another owner, or has just
// been removed.
func (d *Dir) tryLock(id string) (*Lease, error) {
	lock, err := hostfs.TryLock(d.DirOf(id) + lockSuffix)
	if lock == nil {
		return nil, err
	}
	lease := d.Peek(id)
	lease.lock = lock
	return lease, nil
}

// Peek returns the lease id without its lock or its record, for reading its notes.
func (d *Dir) Peek(id string) *Lease {
	dir := d.DirOf(id)
	return &Lease{ID: id, Dirs: provider.Dirs{Work: filepath.Join(dir, "work"), Cache: d.Cache, State: d.Path}, dir: dir}
}

func (l *Lease) recordPath() string { return filepath.Join(l.dir, "record.json") }

// create makes the lease's directories and writes its record.
func (l *Lease) create() error {
	data, err := json.Marshal(l.Record)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(l.Dirs.Work, 0o700); err != nil {
		return err
	}
	if err := hostfs.WriteFile(l.recordPath(), data); err != nil {
		return err
	}
	if l.Record.MemoryDir == "" {
		return nil
	}
	return os.Mkdir(l.Memory(), 0o700)
}

// Sync makes the lease and its hold on the cache survive a power cut. It does not cover the files in Dirs.Work.
func (l *Lease) Sync() error {
	record, err := os.OpenFile(l.recordPath(), os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	// Every step is tried, so that as much as possible is durable after a failure.
	errs := []error{hostfs.SyncAndClose(record)}
	for _, dir := range []string{l.dir, filepath.Dir(l.dir), l.Dirs.State} {
		errs = append(errs, hostfs.SyncDir(dir))
	}
	errs = append(errs, cache.Sync(l.Dirs.Cache, l.Dirs.Work))
	return errors.Join(errs...)
}

// Memory returns the path of the lease's private directory in Record.MemoryDir.
func (l *Lease) Memory() string { return filepath.Join(l.Record.MemoryDir, "sandbox-"+l.ID) }

// RemoveMemory deletes the lease's directory in memory, if it has one.
func (l *Lease) RemoveMemory() error {
	if l.Record.MemoryDir == "" {
		return nil
	}
	// Other users can write to MemoryDir, so the name may now be another user's file.
	if info, err := os.Lstat(l.Memory()); err != nil || !info.IsDir() || makePrivate(l.Memory()) != nil {
		return nil //nolint:nilerr // there is nothing of ours
	}
	return hostfs.RemoveAll(l.Memory())
}

// Abandoned takes over and yields each lease whose owner has died. A lease whose owner died before
// writing the record has an empty Record.
func (d *Dir) Abandoned() iter.Seq2[*Lease, error] {
	return func(yield func(*Lease, error) bool) {
		if err := checkFormat(d.Path, format); err != nil {
			yield(nil, err)
			return
		}
		entries, err := os.ReadDir(d.leases())
		if err != nil {
			yield(nil, err)
			return
		}
		for _, entry := range entries {
			id, isLock := strings.CutSuffix(entry.Name(), lockSuffix)
			if !isLock {
				continue
			}
			lease, err := d.TakeOver(id)
			if lease == nil && err == nil {
				continue
			}
			if !yield(lease, err) {
				return
			}
		}
	}
}

// Await takes over the lease id, whose owner has died. It waits while another process holds the lease.
func (d *Dir) Await(ctx context.Context, id string) (*Lease, error) {
	if !IsID(id) {
		return nil, fmt.Errorf("%.40q is not a sandbox's id", id)
	}
	for {
		if lease, err := d.TakeOver(id); lease != nil || err != nil {
			return lease, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(5 * time.Millisecond):
		}
	}
}

// isOwned reports whether a live process holds the lease id.
func (d *Dir) isOwned(id string) bool {
	lock := flock.New(filepath.Join(d.leases(), id+lockSuffix), flock.SetFlag(os.O_RDONLY))
	defer lock.Close()
	isFree, _ := lock.TryRLock() // a lock file that has just been removed counts as owned
	return !isFree
}

// TakeOver takes over the lease id and reads its record. It returns nil if the lease has a live owner.
func (d *Dir) TakeOver(id string) (*Lease, error) {
	lease, err := d.tryLock(id)
	for lease == nil && err == nil && !d.isOwned(id) { // another process's isOwned had the lock for a moment
		lease, err = d.tryLock(id)
	}
	if lease == nil {
		return nil, err
	}
	data, err := os.ReadFile(lease.recordPath())
	if json.Valid(data) { // a power cut may have torn the record, and then the notes say what the lease was for
		err = json.Unmarshal(data, &lease.Record)
	}
	if found := lease.Record.Version; found > leaseVersion {
		err = fmt.Errorf("%w: the record has version %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, found, leaseVersion)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		lease.Abandon()
		return nil, fmt.Errorf("%s: %w", lease.recordPath(), err)
	}
	return lease, nil
}

// Remove deletes the lease's directories and ends the lease. If they cannot be deleted, the lease is
// left abandoned, for a later attempt.
func (l *Lease) Remove() error {
	if err := l.RemoveMemory(); err != nil {
		l.Abandon()
		return err
	}
	if err := hostfs.RemoveAll(l.dir); err != nil {
		l.Abandon()
		return err
	}
	cache.Drop(l.Dirs)
	hostfs.RemoveLock(l.lock)
	return nil
}

// Abandon ends the lease and keeps the directory.
func (l *Lease) Abandon() { _ = l.lock.Unlock() }

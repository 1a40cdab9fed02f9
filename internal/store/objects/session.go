package objects

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"

	"github.com/gofrs/flock"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sync/semaphore"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
	"github.com/sandbox/sandbox/provider"
)

const (
	maxWorkers   = 4
	maxOpenPacks = 32
	// queuedBytes and queuedObjects bound what may wait for the workers. With a shorter queue, a run of large files
	// or of small ones would leave the workers idle.
	queuedBytes   = 8 << 20
	queuedObjects = 512
)

// A Session reads and adds objects. Only one goroutine may call its methods at a time, while workers compress and
// write the new objects in the background. Other sessions see those objects after [Session.Commit]. Without a commit
// they are deleted.
type Session struct {
	store *Store
	lock  *flock.Flock
	// refresh brings the store's index up to date, the first time that it is called.
	refresh func() error
	open    map[*pack]*os.File
	// verified holds the stored objects that Has has found intact.
	verified map[Ref]bool

	queue   chan Blob           // objects that are not yet compressed
	room    *semaphore.Weighted // bounds the bytes in queue
	pending sync.WaitGroup      // counts the objects that the workers have not yet written

	// finishing writes full drafts to the disk while the next draft fills.
	finishing errgroup.Group

	// mu guards added, drafts and failure against the workers. After pending.Wait no worker runs, so mu is not needed.
	mu      sync.Mutex
	added   map[Ref]location // the location is zero while the object is queued
	drafts  []*draft         // all but the last are full
	failure error            // the first failed write, which fails every later one
}

// Has reports whether the store has the object ref, or the session has added it. A damaged copy does not count, so
// that damage does not spread to new snapshots, and adding the object again repairs it.
func (s *Session) Has(ref Ref) (bool, error) {
	if err := s.refresh(); err != nil {
		return false, err
	}
	s.mu.Lock()
	_, added := s.added[ref]
	failure := s.failure
	s.mu.Unlock()
	if added || s.verified[ref] || failure != nil {
		return true, failure
	}
	copies := s.store.find(ref)
	if len(copies) == 0 {
		return false, nil
	}
	_, _, _, err := s.firstIntact(ref, copies)
	if errors.Is(err, ErrCorrupt) {
		return false, nil
	}
	s.verified[ref] = err == nil
	return true, err
}

// Put adds a copy of data as an object, and returns its ref. A later call reports a failure to write the object.
func (s *Session) Put(data []byte) (Ref, error) {
	if len(data) > MaxSize {
		return Ref{}, fmt.Errorf("%w: a directory's list takes more than %d MiB", provider.ErrLimit, MaxSize>>20)
	}
	ref := Ref(sha256.Sum256(data))
	if has, err := s.Has(ref); has || err != nil {
		return ref, err
	}
	if s.queue == nil {
		s.startWorkers()
	}
	s.mu.Lock()
	s.setAddedLocked(ref, location{})
	s.mu.Unlock()
	s.pending.Add(1)
	_ = s.room.Acquire(context.Background(), weightOf(data)) // this context never ends
	s.queue <- Blob{Ref: ref, Stored: slices.Clone(data)}
	return ref, nil
}

// weightOf returns how much of the queue's room data takes. The bound lets an object of any size into the queue.
func weightOf(data []byte) int64 { return int64(min(len(data), queuedBytes/2)) }

// startWorkers starts the goroutines that compress and write queued objects until the session is closed.
func (s *Session) startWorkers() {
	s.queue = make(chan Blob, queuedObjects)
	s.room = semaphore.NewWeighted(queuedBytes)
	for range min(runtime.GOMAXPROCS(0), maxWorkers) {
		go func() {
			var buf []byte
			for plain := range s.queue {
				s.room.Release(weightOf(plain.Stored))
				_ = s.write(compress(plain.Ref, plain.Stored, &buf)) // write keeps the error in s.failure
				s.pending.Done()
			}
		}()
	}
}

// PutBlob adds a blob, which the caller must have verified.
func (s *Session) PutBlob(b Blob) error {
	if has, err := s.Has(b.Ref); has || err != nil {
		return err
	}
	return s.write(b)
}

// setAddedLocked records where the session has put the object ref. The caller holds s.mu.
func (s *Session) setAddedLocked(ref Ref, at location) {
	if s.added == nil {
		s.added = map[Ref]location{}
	}
	s.added[ref] = at
}

// write appends b to the last draft. It keeps a failure in s.failure.
func (s *Session) write(b Blob) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure != nil {
		return s.failure
	}
	if s.failure = s.makeRoomLocked(); s.failure != nil {
		return s.failure
	}
	var at location
	at, s.failure = s.drafts[len(s.drafts)-1].add(b)
	s.setAddedLocked(b.Ref, at)
	return s.failure
}

// makeRoomLocked starts a new draft if there is none, or the last is full. The caller holds s.mu.
func (s *Session) makeRoomLocked() error {
	if len(s.drafts) > 0 {
		last := s.drafts[len(s.drafts)-1]
		if last.size < packSize {
			return nil
		}
		s.finishing.Go(last.finish)
	}
	next, err := newDraft(s.store.dir)
	if err != nil {
		return err
	}
	s.drafts = append(s.drafts, next)
	return nil
}

// Get returns the object ref, checked against its hash.
func (s *Session) Get(ref Ref) ([]byte, error) {
	_, data, err := s.get(ref)
	return data, err
}

// GetBlob is like Get, but returns the object as it is stored.
func (s *Session) GetBlob(ref Ref) (Blob, error) {
	blob, _, err := s.get(ref)
	return blob, err
}

// get returns the object ref in both forms, from the session's drafts or from the store's packs.
func (s *Session) get(ref Ref) (Blob, []byte, error) {
	if err := s.refresh(); err != nil {
		return Blob{}, nil, err
	}
	copies := s.store.find(ref)
	s.mu.Lock()
	_, added := s.added[ref]
	s.mu.Unlock()
	if added {
		if err := s.flush(); err != nil {
			return Blob{}, nil, err
		}
		copies = []location{s.added[ref]}
	}
	if len(copies) == 0 {
		return Blob{}, nil, s.store.missing(ref)
	}
	_, blob, data, err := s.firstIntact(ref, copies)
	return blob, data, err
}

// flush waits until everything that the session has added can be read from the drafts' files.
func (s *Session) flush() error {
	s.pending.Wait()
	if s.failure != nil {
		return s.failure
	}
	finishErr := s.finishing.Wait()
	flushErr := s.drafts[len(s.drafts)-1].Flush()
	s.failure = errors.Join(finishErr, flushErr)
	return s.failure
}

// firstIntact returns the first of copies that matches ref. If none does, it returns the last, with its error.
func (s *Session) firstIntact(ref Ref, copies []location) (at location, blob Blob, data []byte, err error) {
	for _, at = range copies {
		if blob, err = s.read(ref, at); err != nil {
			continue
		}
		if data, err = blob.Open(); err == nil {
			break
		}
	}
	return at, blob, data, err
}

// read returns the blob at a location, without verifying it.
func (s *Session) read(ref Ref, at location) (Blob, error) {
	file, err := s.openPack(at.pack)
	if err != nil {
		return Blob{}, err
	}
	blob := Blob{ref, at.size, make([]byte, at.stored)}
	if _, err := file.ReadAt(blob.Stored, at.offset); err != nil {
		return Blob{}, Corrupt("object %.12s: %w", ref, err)
	}
	return blob, nil
}

// openPack returns the open file of p. The session keeps up to maxOpenPacks files open.
func (s *Session) openPack(p *pack) (*os.File, error) {
	if file := s.open[p]; file != nil {
		return file, nil
	}
	if s.open == nil || len(s.open) == maxOpenPacks {
		s.closePacks()
	}
	file, err := os.Open(p.path)
	if err != nil {
		return nil, err
	}
	s.open[p] = file
	return file, nil
}

// closePacks closes the files that openPack has opened.
func (s *Session) closePacks() {
	for _, file := range s.open {
		file.Close()
	}
	s.open = map[*pack]*os.File{}
}

// Commit makes the added objects durable, and visible to other sessions. The session can still be used afterwards.
func (s *Session) Commit() error {
	s.pending.Wait()
	if s.failure != nil || len(s.drafts) == 0 {
		return s.failure
	}
	s.closePacks()
	s.failure = s.publishDrafts()
	return s.failure
}

// publishDrafts finishes the drafts, renames them to packs, and adds them to the store's index.
func (s *Session) publishDrafts() error {
	lastErr := s.drafts[len(s.drafts)-1].finish()
	earlierErr := s.finishing.Wait()
	if err := errors.Join(lastErr, earlierErr); err != nil {
		return err
	}
	for _, d := range s.drafts {
		if err := os.Rename(d.path, strings.TrimSuffix(d.path, draftSuffix)+packSuffix); err != nil {
			return err
		}
	}
	s.drafts = nil
	s.added = nil
	syncErr := hostfs.SyncDir(s.store.dir)
	refreshErr := s.store.refresh()
	return errors.Join(syncErr, refreshErr)
}

// Close ends the session, and deletes the objects that it has not committed.
func (s *Session) Close() {
	s.pending.Wait()
	if s.queue != nil {
		close(s.queue)
	}
	_ = s.finishing.Wait() // the drafts are deleted anyway
	s.closePacks()
	for _, d := range s.drafts {
		d.file.Close()
		os.Remove(d.path) // after a failure, the next sweep removes the draft
	}
	s.lock.Close()
}

// StoredSize returns the bytes that a committed object takes, or zero if the store lacks it. It reads only the index.
func (s *Session) StoredSize(ref Ref) (int64, error) {
	if err := s.refresh(); err != nil {
		return 0, err
	}
	copies := s.store.find(ref)
	if len(copies) == 0 {
		return 0, nil
	}
	return int64(copies[0].stored), nil
}

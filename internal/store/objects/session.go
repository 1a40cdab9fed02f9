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
	// So much may wait for the workers, who would otherwise stand idle behind a run of large files, or of small ones.
	queuedBytes   = 8 << 20
	queuedObjects = 512
)

// A Session reads and adds objects, from one goroutine. What it adds is seen by
// others once it is committed, and is otherwise deleted.
type Session struct {
	store   *Store
	lock    *flock.Flock
	refresh func() error
	open    map[*pack]*os.File
	// sound holds the stored objects that Has has verified.
	sound map[Ref]bool

	queue   chan Blob // not yet compressed
	room    *semaphore.Weighted
	pending sync.WaitGroup

	// finishing has the full drafts, which go to the disk while the next one fills.
	finishing errgroup.Group

	mu      sync.Mutex
	added   map[Ref]location // zero while it is queued
	drafts  []*draft         // all but the last are finished
	failure error
}

// Has reports whether the object need not be added. A copy that is damaged does
// not count, so the damage does not spread, and adding the object again repairs it.
func (s *Session) Has(ref Ref) (bool, error) {
	if err := s.refresh(); err != nil {
		return false, err
	}
	s.mu.Lock()
	_, added := s.added[ref]
	failure := s.failure
	s.mu.Unlock()
	if added || s.sound[ref] || failure != nil {
		return true, failure
	}
	if copies := s.store.find(ref); len(copies) > 0 {
		if _, _, _, err := s.firstSound(ref, copies); !errors.Is(err, ErrCorrupt) {
			s.sound[ref] = err == nil
			return true, err
		}
	}
	return false, nil
}

// Put adds a copy of data.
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
	s.note(ref, location{})
	s.mu.Unlock()
	s.pending.Add(1)
	_ = s.room.Acquire(context.Background(), weightOf(data)) // this context never ends
	s.queue <- Blob{Ref: ref, Stored: slices.Clone(data)}
	return ref, nil
}

func weightOf(data []byte) int64 { return int64(min(len(data), queuedBytes/2)) }

func (s *Session) startWorkers() {
	s.queue, s.room = make(chan Blob, queuedObjects), semaphore.NewWeighted(queuedBytes)
	for range min(runtime.GOMAXPROCS(0), maxWorkers) {
		go func() {
			var buf []byte
			for plain := range s.queue {
				s.room.Release(weightOf(plain.Stored))
				_ = s.write(compress(plain.Ref, plain.Stored, &buf)) // it is kept as s.failure
				s.pending.Done()
			}
		}()
	}
}

// PutBlob adds a blob that has been verified.
func (s *Session) PutBlob(b Blob) error {
	if has, err := s.Has(b.Ref); has || err != nil {
		return err
	}
	return s.write(b)
}

func (s *Session) note(ref Ref, at location) {
	if s.added == nil {
		s.added = map[Ref]location{}
	}
	s.added[ref] = at
}

func (s *Session) write(b Blob) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.failure == nil {
		s.failure = s.makeRoom()
	}
	if s.failure == nil {
		var at location
		at, s.failure = s.drafts[len(s.drafts)-1].add(b)
		s.note(b.Ref, at)
	}
	return s.failure
}

func (s *Session) makeRoom() error {
	if len(s.drafts) > 0 {
		last := s.drafts[len(s.drafts)-1]
		if last.size < packSize {
			return nil
		}
		s.finishing.Go(last.finish)
	}
	next, err := newDraft(s.store.dir)
	if err == nil {
		s.drafts = append(s.drafts, next)
	}
	return err
}

// Get returns an object, verified.
func (s *Session) Get(ref Ref) ([]byte, error) {
	_, data, err := s.get(ref)
	return data, err
}

// GetBlob returns an object as it is stored, verified.
func (s *Session) GetBlob(ref Ref) (Blob, error) {
	blob, _, err := s.get(ref)
	return blob, err
}

func (s *Session) get(ref Ref) (Blob, []byte, error) {
	if err := s.refresh(); err != nil {
		return Blob{}, nil, err
	}
	copies := s.store.find(ref)
	s.mu.Lock()
	_, added := s.added[ref]
	s.mu.Unlock()
	if added {
		if s.pending.Wait(); s.failure == nil {
			s.failure = errors.Join(s.finishing.Wait(), s.drafts[len(s.drafts)-1].Flush())
		}
		if copies = []location{s.added[ref]}; s.failure != nil {
			return Blob{}, nil, s.failure
		}
	}
	if len(copies) == 0 {
		return Blob{}, nil, s.store.missing(ref)
	}
	_, blob, data, err := s.firstSound(ref, copies)
	return blob, data, err
}

func (s *Session) firstSound(ref Ref, copies []location) (at location, blob Blob, data []byte, err error) {
	for _, at = range copies {
		if blob, err = s.read(ref, at); err == nil {
			data, err = blob.Open()
		}
		if err == nil {
			break
		}
	}
	return at, blob, data, err
}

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

func (s *Session) openPack(p *pack) (file *os.File, err error) {
	if file = s.open[p]; file != nil {
		return file, nil
	}
	if s.open == nil || len(s.open) == maxOpenPacks {
		s.closePacks()
	}
	if file, err = os.Open(p.path); err == nil {
		s.open[p] = file
	}
	return file, err
}

func (s *Session) closePacks() {
	for _, file := range s.open {
		file.Close()
	}
	s.open = map[*pack]*os.File{}
}

// Commit makes what was added durable, and visible. The session goes on.
func (s *Session) Commit() error {
	if s.pending.Wait(); s.failure != nil || len(s.drafts) == 0 {
		return s.failure
	}
	s.closePacks()
	if s.failure = errors.Join(s.drafts[len(s.drafts)-1].finish(), s.finishing.Wait()); s.failure != nil {
		return s.failure
	}
	for _, d := range s.drafts {
		if s.failure = os.Rename(d.path, strings.TrimSuffix(d.path, draftSuffix)+packSuffix); s.failure != nil {
			return s.failure
		}
	}
	s.drafts, s.added = nil, nil
	s.failure = errors.Join(hostfs.SyncDir(s.store.dir), s.store.refresh())
	return s.failure
}

// Close ends the session.
func (s *Session) Close() {
	if s.pending.Wait(); s.queue != nil {
		close(s.queue)
	}
	_ = s.finishing.Wait() // they are deleted anyway
	s.closePacks()
	for _, d := range s.drafts {
		d.file.Close()
		os.Remove(d.path) // or else the next sweep does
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

package objects

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

const (
	// lockFile is locked by every session: shared by ordinary ones, and exclusively by [Store.BeginAlone].
	lockFile = "lock"
	// gateFile is locked by BeginAlone to make new sessions wait, which is called closing the gate.
	gateFile  = "gate"
	lockRetry = 5 * time.Millisecond

	// firstGateTime and longestGateTime bound how long the gate stays closed at a time.
	firstGateTime   = 200 * time.Millisecond
	longestGateTime = 10 * time.Second
)

// A Store is a directory of packs, with an index of them in memory.
type Store struct {
	dir string

	// mu guards packs, index and damaged.
	mu      sync.RWMutex
	packs   map[string]*pack // by file name
	index   map[Ref][]location
	damaged error // why a pack could not be read, if one could not
}

// New returns the store in dir. The directory is made when the first session begins.
func New(dir string) *Store { return &Store{dir: dir} }

// Begin starts a session. No object is deleted until the session is closed.
func (s *Store) Begin(ctx context.Context) (*Session, error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	gate := flock.New(filepath.Join(s.dir, gateFile))
	if _, err := os.Stat(gate.Path()); err == nil { // the file exists only once a BeginAlone has had to wait
		if _, err := gate.TryRLockContext(ctx, lockRetry); err != nil {
			return nil, err
		}
		gate.Close()
	}
	lock := flock.New(filepath.Join(s.dir, lockFile))
	if _, err := lock.TryRLockContext(ctx, lockRetry); err != nil {
		return nil, err
	}
	return s.newSession(lock), nil
}

// BeginAlone starts an exclusive session. It waits for all other sessions to end, and new ones wait for this one.
//
// Sessions that overlap would keep BeginAlone waiting for ever, so at times it closes the gate on new ones. It
// opens the gate again after a while, since a running session may be long, or may be waiting for a new session.
func (s *Store) BeginAlone(ctx context.Context) (*Session, error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(s.dir, lockFile))
	for gateTime := firstGateTime; ctx.Err() == nil; gateTime = min(2*gateTime, longestGateTime) {
		isAlone, err := lockWithin(ctx, lock, 2*gateTime)
		if err != nil {
			return nil, err
		}
		if !isAlone {
			isAlone, err = s.lockBehindGate(ctx, lock, gateTime)
		}
		if err != nil {
			return nil, err
		}
		if isAlone {
			return s.newSession(lock), nil
		}
	}
	return nil, ctx.Err()
}

// lockBehindGate is like lockWithin, but keeps the gate closed while it waits.
func (s *Store) lockBehindGate(ctx context.Context, lock *flock.Flock, timeout time.Duration) (bool, error) {
	gate := flock.New(filepath.Join(s.dir, gateFile))
	defer gate.Close()
	if isClosed, _ := lockWithin(ctx, gate, timeout); !isClosed { // a full disk may have no room for the gate's file
		return false, nil
	}
	return lockWithin(ctx, lock, timeout)
}

// lockWithin takes lock exclusively. It reports false, and no error, if timeout passes or ctx ends first.
func lockWithin(ctx context.Context, lock *flock.Flock, timeout time.Duration) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	isLocked, err := lock.TryLockContext(ctx, lockRetry)
	if errors.Is(err, ctx.Err()) {
		return isLocked, nil
	}
	return isLocked, err
}

// newSession returns a session that owns lock, which the caller has taken.
func (s *Store) newSession(lock *flock.Flock) *Session {
	return &Session{store: s, lock: lock, verified: map[Ref]bool{}, refresh: sync.OnceValue(s.refresh)}
}

// Size counts the packs and their bytes. It only lists the directory, and needs no session.
func (s *Store) Size() (packs int, bytes int64) {
	entries, _ := os.ReadDir(s.dir) // the store may not have been made yet
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), packSuffix) {
			continue
		}
		if info, err := entry.Info(); err == nil {
			packs++
			bytes += info.Size()
		}
	}
	return packs, bytes
}

// refresh updates the index with the packs that other sessions and processes have added or deleted.
func (s *Store) refresh() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries, err := os.ReadDir(s.dir)
	if err != nil {
		return err
	}
	present := map[string]*pack{}
	var added []*pack
	s.damaged = nil
	for _, entry := range entries {
		name := entry.Name()
		if p := s.packs[name]; p != nil {
			present[name] = p
			continue
		}
		if !strings.HasSuffix(name, packSuffix) {
			continue
		}
		p, err := readPack(filepath.Join(s.dir, name))
		if errors.Is(err, ErrCorrupt) {
			s.damaged = err
			continue
		}
		if err != nil {
			return err
		}
		present[name] = p
		added = append(added, p)
	}
	anyDeleted := len(present)-len(added) < len(s.packs)
	if s.index == nil || anyDeleted {
		s.index = map[Ref][]location{}
		added = slices.Collect(maps.Values(present))
	}
	for _, p := range added {
		p.locate(s.index)
	}
	s.packs = present
	return nil
}

// allPacks returns the packs that the index has.
func (s *Store) allPacks() []*pack {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.packs))
}

// find returns the location of each committed copy of the object ref.
func (s *Store) find(ref Ref) []location {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.index[ref]
}

// missing returns the error for an object that the index lacks. A damaged pack may be the reason, so that is named too.
func (s *Store) missing(ref Ref) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return errors.Join(Corrupt("object %.12s is missing", ref), s.damaged)
}

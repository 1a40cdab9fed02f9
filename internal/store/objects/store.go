package objects

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
)

const (
	lockFile  = "lock"
	gateFile  = "gate"
	lockRetry = 5 * time.Millisecond

	// These bound how long [Store.BeginAlone] keeps new sessions waiting at a time.
	firstGateTime   = 200 * time.Millisecond
	longestGateTime = 10 * time.Second
)

// A Store is a directory of packs, with an index of them in memory.
type Store struct {
	dir string

	mu      sync.RWMutex
	packs   map[string]*pack
	index   map[Ref][]location
	damaged error // of the packs that could not be read
}

// New returns the store in dir, which is made when it is first used.
func New(dir string) *Store { return &Store{dir: dir} }

// Begin starts a session. No object disappears until it is closed.
func (s *Store) Begin(ctx context.Context) (*Session, error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	gate := flock.New(filepath.Join(s.dir, gateFile))
	if _, err := os.Stat(gate.Path()); err == nil { // only a collection that has had to wait makes it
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

// BeginAlone waits until there is no other session, and keeps it so.
//
// Sessions that overlap would keep it waiting for ever, so at times it closes a gate on new ones. It
// opens the gate again after a while, since a session may be long, or be waiting for one of its own.
func (s *Store) BeginAlone(ctx context.Context) (*Session, error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(s.dir, lockFile))
	for closed := firstGateTime; ctx.Err() == nil; closed = min(2*closed, longestGateTime) {
		isAlone, err := lockWithin(ctx, lock, 2*closed)
		if err == nil && !isAlone {
			isAlone, err = s.lockBehindGate(ctx, lock, closed)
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

func (s *Store) lockBehindGate(ctx context.Context, lock *flock.Flock, limit time.Duration) (bool, error) {
	gate := flock.New(filepath.Join(s.dir, gateFile))
	defer gate.Close()
	if isClosed, _ := lockWithin(ctx, gate, limit); !isClosed { // a full disk may have no room for it
		return false, nil
	}
	return lockWithin(ctx, lock, limit)
}

// lockWithin reports false, and no error, if limit passes or ctx ends.
func lockWithin(ctx context.Context, lock *flock.Flock, limit time.Duration) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	isLocked, err := lock.TryLockContext(ctx, lockRetry)
	if errors.Is(err, ctx.Err()) {
		return isLocked, nil
	}
	return isLocked, err
}

func (s *Store) newSession(lock *flock.Flock) *Session {
	return &Session{store: s, lock: lock, sound: map[Ref]bool{}, refresh: sync.OnceValue(s.refresh)}
}

// Size counts the packs and their bytes, from a listing alone.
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

// refresh catches up with other sessions and processes.
func (s *Store) refresh() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	entries, err := os.ReadDir(s.dir)
	if err != nil {
		return err
	}
	present, kept := map[string]*pack{}, 0
	var added []*pack
	s.damaged = nil
	for _, entry := range entries {
		name := entry.Name()
		if p := s.packs[name]; p != nil {
			present[name], kept = p, kept+1
		} else if strings.HasSuffix(name, packSuffix) {
			switch p, err := readPack(filepath.Join(s.dir, name)); {
			case errors.Is(err, ErrCorrupt):
				s.damaged = err
			case err != nil:
				return err
			default:
				present[name], added = p, append(added, p)
			}
		}
	}
	if s.index == nil || kept < len(s.packs) {
		s.index, added = map[Ref][]location{}, nil
		for _, p := range present {
			added = append(added, p)
		}
	}
	for _, p := range added {
		p.locate(s.index)
	}
	s.packs = present
	return nil
}

func (s *Store) find(ref Ref) []location {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.index[ref]
}

func (s *Store) missing(ref Ref) error {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return errors.Join(Corrupt("object %.12s is missing", ref), s.damaged)
}

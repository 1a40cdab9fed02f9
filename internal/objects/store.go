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

const lockRetry = 5 * time.Millisecond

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
	return s.begin(ctx, (*flock.Flock).TryRLockContext)
}

// BeginAlone waits until there is no other session, and keeps it so.
func (s *Store) BeginAlone(ctx context.Context) (*Session, error) {
	return s.begin(ctx, (*flock.Flock).TryLockContext)
}

func (s *Store) begin(ctx context.Context, take func(*flock.Flock, context.Context, time.Duration) (bool, error)) (*Session, error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return nil, err
	}
	lock := flock.New(filepath.Join(s.dir, "lock"))
	if _, err := take(lock, ctx, lockRetry); err != nil {
		return nil, err
	}
	return &Session{store: s, lock: lock, sound: map[Ref]bool{}, refresh: sync.OnceValue(s.refresh)}, nil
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

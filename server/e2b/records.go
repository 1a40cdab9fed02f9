package e2b

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"

	"github.com/gofrs/flock"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// records are what the API says of each thing beyond what the manager keeps, one file to each.
type records struct {
	dir  string
	lock *flock.Flock
}

func openRecords(dir string) (*records, error) {
	dir, err := state.Claim(dir, "sandbox e2b 1")
	if err != nil {
		return nil, err
	}
	lock, err := hostfs.TryLock(filepath.Join(dir, "lock"))
	if lock == nil && err == nil {
		err = fmt.Errorf("%s is %w by another server", dir, sandbox.ErrInUse)
	}
	return &records{dir, lock}, err
}

func (r *records) close() error { return r.lock.Close() }

// recordVersion covers every kind. A later release raises it for any member that must not be ignored or dropped.
const recordVersion = 1

// An envelope is a record's file.
type envelope[T any] struct {
	Version int `json:"version"`
	Record  T   `json:"record"`
}

// checkVersion reads nothing else, since the rest may have another shape.
func checkVersion(text []byte) error {
	var stored envelope[json.RawMessage]
	_ = json.Unmarshal(text, &stored) // then it has no version
	if stored.Version > recordVersion {
		return fmt.Errorf("%w: its record has version %d, and this release reads up to %d; upgrade", errors.ErrUnsupported, stored.Version, recordVersion)
	}
	return nil
}

func parseRecord[T any](text []byte) (T, error) {
	var stored envelope[T]
	err := cmp.Or(checkVersion(text), json.Unmarshal(text, &stored))
	if err == nil && stored.Version < 1 {
		err = errors.New("it has no version")
	}
	return stored.Record, err
}

// A shelf holds one tenant's records of one kind.
type shelf[T any] struct {
	dir string
	log *slog.Logger
}

func shelfOf[T any](s *Server, t *tenant, kind string) shelf[T] {
	return shelf[T]{filepath.Join(s.records.dir, catalog.FileName("in", t.name), kind), s.opts.Logger}
}

func (s shelf[T]) path(name string) string {
	return filepath.Join(s.dir, catalog.FileName("of", name)+".json")
}

func (s shelf[T]) put(name string, record T) error {
	old, _ := os.ReadFile(s.path(name)) // there may be none
	if err := checkVersion(old); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	text, err := json.Marshal(envelope[T]{recordVersion, record})
	if err := errors.Join(err, os.MkdirAll(s.dir, 0o700)); err != nil {
		return err
	}
	return hostfs.WriteDurably(s.path(name), text)
}

func (s shelf[T]) remove(name string) error {
	if err := os.Remove(s.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

func (s shelf[T]) all() (records []T, _ error) {
	entries, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	for _, entry := range entries {
		if !strings.HasSuffix(entry.Name(), ".json") {
			continue
		}
		path := filepath.Join(s.dir, entry.Name())
		text, err := os.ReadFile(path)
		if err != nil {
			return nil, err
		}
		record, err := parseRecord[T](text)
		if err != nil { // one that is spoilt, or a later release's, must not take the rest with it
			s.log.Error("a record is left as it is, and not used", "path", path, "error", err)
			continue
		}
		records = append(records, record)
	}
	return records, err
}

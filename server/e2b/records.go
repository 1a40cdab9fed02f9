package e2b

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"unicode"
)

// recordVersion is the version of every kind of record. A later release raises it when it adds a member that
// must not be ignored or dropped.
const recordVersion = 1

// An envelope is the contents of a record's file.
type envelope[T any] struct {
	Version int `json:"version"`
	Record  T   `json:"record"`
}

// checkVersion refuses a file of a later release. It reads only the version, since the rest may have another shape.
func checkVersion(text []byte) error {
	var stored envelope[json.RawMessage]
	_ = json.Unmarshal(text, &stored) // a malformed file has no version
	if stored.Version > recordVersion {
		return fmt.Errorf("%w: the record has version %d, and this release reads up to %d; upgrade",
			errors.ErrUnsupported, stored.Version, recordVersion)
	}
	return nil
}

// parseRecord returns the record in a file's contents.
func parseRecord[T any](text []byte) (T, error) {
	var stored envelope[T]
	if err := checkVersion(text); err != nil {
		return stored.Record, err
	}
	if err := json.Unmarshal(text, &stored); err != nil {
		return stored.Record, err
	}
	if stored.Version < 1 {
		return stored.Record, errors.New("the record has no version")
	}
	return stored.Record, nil
}

// A recordStore holds one tenant's records of one kind, each in a file of its own.
type recordStore[T any] struct {
	dir string
	log *slog.Logger
}

// recordStoreOf returns the store of a tenant's "sandboxes", "snapshots", "volumes", "templates" or "build-logs".
func recordStoreOf[T any](s *Server, t *tenant, kind string) recordStore[T] {
	return recordStore[T]{filepath.Join(s.dir.path, fileName("in", t.name), kind), s.opts.Logger}
}

// fileName returns a file's name for a name, such that names which differ only in case do not collide on any
// filesystem. A capital becomes "!" and its lower case, and a dot becomes "!_". The prefix avoids the names
// that Windows reserves.
func fileName(prefix, name string) string {
	var escaped strings.Builder
	for _, letter := range name {
		switch {
		case letter == '.':
			escaped.WriteString("!_")
		case 'A' <= letter && letter <= 'Z':
			escaped.WriteString("!" + string(unicode.ToLower(letter)))
		default:
			escaped.WriteRune(letter)
		}
	}
	return prefix + "-" + escaped.String()
}

func (s recordStore[T]) path(name string) string {
	return filepath.Join(s.dir, fileName("of", name)+".json")
}

// put writes a record durably. It refuses to replace a record of a later release.
func (s recordStore[T]) put(name string, record T) error {
	old, _ := os.ReadFile(s.path(name)) // there may be no old record
	if err := checkVersion(old); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	text, err := json.Marshal(envelope[T]{recordVersion, record})
	if err != nil {
		return err
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	return writeDurably(s.path(name), text)
}

// get returns one record, or [fs.ErrNotExist].
func (s recordStore[T]) get(name string) (record T, _ error) {
	text, err := os.ReadFile(s.path(name))
	if err != nil {
		return record, err
	}
	return parseRecord[T](text)
}

// remove deletes a record, if it exists.
func (s recordStore[T]) remove(name string) error {
	if err := os.Remove(s.path(name)); !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// all returns every record that this release can read, and logs the others.
func (s recordStore[T]) all() (records []T, _ error) {
	entries, err := os.ReadDir(s.dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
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
		if err != nil { // a damaged record, or a later release's, must not make the rest unusable
			s.log.Error("a record is left as it is, and not used", "path", path, "error", err)
			continue
		}
		records = append(records, record)
	}
	return records, nil
}

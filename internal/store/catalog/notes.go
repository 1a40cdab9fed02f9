package catalog

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const notesDir = "notes"

// note returns the path of the note of the given kind on the snapshot id.
func (c *Catalog) note(id, kind string) string { return filepath.Join(c.dir, notesDir, id+"."+kind) }

// SetNote attaches data, as a note of the given kind, to a snapshot for as long as the snapshot exists. Notes stay in
// this store: no export carries a note, and no import can bring one.
func (t *Tx) SetNote(id, kind string, data []byte) error {
	if err := os.MkdirAll(filepath.Join(t.dir, notesDir), 0o700); err != nil {
		return err
	}
	return hostfs.WriteDurably(t.note(id, kind), data)
}

// Note returns what SetNote kept, or an error that matches [fs.ErrNotExist].
func (t *Tx) Note(id, kind string) ([]byte, error) {
	if _, err := os.Stat(t.ManifestPath(id)); err != nil {
		return nil, err
	}
	return os.ReadFile(t.note(id, kind))
}

// Noted lists the snapshots that have a note of the given kind.
func (t *Tx) Noted(kind string) (ids []string, _ error) {
	entries, err := os.ReadDir(filepath.Join(t.dir, notesDir))
	for _, entry := range entries {
		if id, ok := strings.CutSuffix(entry.Name(), "."+kind); ok {
			ids = append(ids, id)
		}
	}
	return ids, ignoreAbsent(err)
}

// DropNote undoes SetNote.
func (t *Tx) DropNote(id, kind string) error { return ignoreAbsent(os.Remove(t.note(id, kind))) }

// SweepNotes deletes the notes of snapshots that no longer exist.
func (c *Catalog) SweepNotes() error {
	entries, err := os.ReadDir(filepath.Join(c.dir, notesDir))
	err = ignoreAbsent(err)
	for _, entry := range entries {
		id, _, _ := strings.Cut(entry.Name(), ".")
		if _, statErr := os.Stat(c.ManifestPath(id)); errors.Is(statErr, fs.ErrNotExist) {
			err = errors.Join(err, ignoreAbsent(os.Remove(filepath.Join(c.dir, notesDir, entry.Name()))))
		}
	}
	return err
}

package persist

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// adoptRemainsOfVersion1 gives a lease to each directory unsaved/in-NAMESPACE+KIND-NAME, in which version 1 kept
// an engine's files. Those have no journal, so they can be listed, copied and removed, but not saved.
func (s *Store) adoptRemainsOfVersion1() error {
	top := s.unsaved().DirOf("")
	entries, _ := os.ReadDir(top) // there are usually none
	var failures []error
	for _, entry := range entries {
		first, second, _ := strings.Cut(entry.Name(), "+")
		in, namespace := catalog.ParseFileName(first)
		kind, name := catalog.ParseFileName(second)
		info, err := entry.Info()
		if in != "in" || name == "" || err != nil {
			continue
		}
		record := remainsRecord{
			Namespace: namespace, Since: info.ModTime(), Reason: "its save failed",
			Names: []unsavedName{{Kind: kind, Name: name}},
		}
		failures = append(failures, s.adoptDir(filepath.Join(top, entry.Name()), record))
	}
	return errors.Join(failures...)
}

func (s *Store) adoptDir(dir string, record remainsRecord) error {
	lease, err := s.unsaved().Acquire(state.Record{})
	if err != nil {
		return err
	}
	if err := moveIntoLease(dir, lease, record); err != nil {
		return errors.Join(err, lease.Remove())
	}
	lease.Abandon()
	return nil
}

// moveIntoLease makes the record durable first, since a lease in unsaved/ that has none is deleted.
func moveIntoLease(dir string, lease *state.Lease, record remainsRecord) error {
	if err := remainsNote.WriteDurably(lease, record); err != nil {
		return err
	}
	if err := lease.Sync(); err != nil {
		return err
	}
	if err := os.Remove(lease.Dirs.Work); err != nil {
		return err
	}
	return os.Rename(dir, lease.Dirs.Work)
}

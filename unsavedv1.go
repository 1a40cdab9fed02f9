package sandbox

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandbox/sandbox/internal/store/catalog"
	"github.com/sandbox/sandbox/internal/store/state"
)

// adoptBareRemains gives a lease to each directory unsaved/in-NAMESPACE+KIND-NAME, in which version 1 kept
// an engine's files. Those have no journal, so they can be listed, copied and removed, but not saved.
func (s *shared) adoptBareRemains() (err error) {
	unsaved := s.state.Unsaved()
	entries, _ := os.ReadDir(unsaved.DirOf("")) // there are usually none
	for _, entry := range entries {
		first, second, _ := strings.Cut(entry.Name(), "+")
		in, namespace := catalog.ParseFileName(first)
		kind, name := catalog.ParseFileName(second)
		info, statErr := entry.Info()
		if in != "in" || name == "" || statErr != nil {
			continue
		}
		record := remainsRecord{Namespace: namespace, Since: info.ModTime(), Reason: "its save failed"}
		record.Names = []unsavedName{{Kind: kind, Name: name}}
		err = errors.Join(err, adoptBareDir(unsaved, filepath.Join(unsaved.DirOf(""), entry.Name()), record))
	}
	return err
}

func adoptBareDir(unsaved *state.Dir, dir string, record remainsRecord) error {
	lease, err := unsaved.Acquire(state.Record{})
	if err != nil {
		return err
	}
	err = errors.Join(remainsNote.WriteDurably(lease, record), lease.Sync(), os.Remove(lease.Dirs.Work))
	if err == nil {
		err = os.Rename(dir, lease.Dirs.Work)
	}
	if err != nil {
		return errors.Join(err, lease.Remove())
	}
	lease.Abandon()
	return nil
}

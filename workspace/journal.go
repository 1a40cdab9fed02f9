package workspace

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/sandbox/sandbox/internal/store/objects"
	"github.com/sandbox/sandbox/internal/sys/fileops"
	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

const (
	journalsDir = "workspaces"
	stagePrefix = ".sandbox-apply-"
	lockRetry   = 5 * time.Millisecond
)

// checkpoint is called after each step that a crash could follow. Tests replace it to stop there.
var checkpoint = func() {}

// A journal is the store's record of an Apply in progress.
type journal struct {
	file string
	root *os.Root

	Version int `cbor:"version"`
	// Stage names a directory in the checkout, since a rename cannot leave a filesystem. The stage holds the new
	// files until they are moved in, and the old files once they have been moved out.
	Stage string `cbor:"stage"`
	// Steps are listed only while some may have been taken and others not.
	Steps []step `cbor:"steps"`
}

// valid reports whether the journal names a stage, and has only known kinds of step. An unknown step could not
// be undone, and the stage would then be removed with an old file in it.
func (j *journal) valid() bool {
	return filepath.Base(j.Stage) == j.Stage && strings.HasPrefix(j.Stage, stagePrefix) &&
		!slices.ContainsFunc(j.Steps, func(s step) bool { return s.Do < takeOut || s.Do > makeDir })
}

func (w *Workspace) journalFile() string {
	return filepath.Join(w.catalog.Dir(), journalsDir, w.key()+".journal")
}

// withCheckoutLock runs work while no other user of the store reads or writes the checkout. It first undoes any
// Apply that was interrupted.
func (w *Workspace) withCheckoutLock(ctx context.Context, work func() error) error {
	if err := os.MkdirAll(filepath.Dir(w.journalFile()), 0o700); err != nil {
		return err
	}
	for {
		lock, err := hostfs.TryLock(w.journalFile() + ".lock")
		if err != nil {
			return err
		}
		if lock != nil {
			defer hostfs.RemoveLock(lock)
			break
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(lockRetry):
		}
	}
	if err := w.recoverJournal(); err != nil {
		return fmt.Errorf("undo an interrupted apply: %w", err)
	}
	return work()
}

// recoverJournal rolls back the Apply that a journal describes, if there is a journal. The caller holds the
// checkout's lock.
func (w *Workspace) recoverJournal() error {
	j := &journal{file: w.journalFile()}
	data, err := os.ReadFile(j.file)
	if err != nil {
		return ignoreAbsent(err)
	}
	err = unmarshalVersioned(j.file, data, journalVersion, j)
	if errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	if err != nil || !j.valid() {
		return objects.Corrupt("%s is malformed; check the checkout, and remove that file", j.file)
	}
	if j.root, err = hostfs.OpenRoot(w.record.Dir); err != nil {
		return ignoreAbsent(err) // the journal is kept, in case the checkout comes back
	}
	defer j.root.Close()
	if _, err := j.root.Lstat(j.Stage); errors.Is(err, fs.ErrNotExist) && len(j.Steps) > 0 {
		lost := fmt.Errorf("%s was removed, with the old files; the checkout may hold some of the changes", j.Stage)
		removeErr := os.Remove(j.file)
		return errors.Join(lost, removeErr)
	}
	return j.rollBack()
}

// write syncs the directories that j.Steps touch, and then durably replaces the journal with one that lists steps.
func (j *journal) write(steps []step) error {
	dirs := map[string]bool{".": true, j.Stage: true}
	for _, s := range j.Steps {
		dirs[path.Dir(s.Path)] = true
	}
	for dir := range dirs {
		if info, err := lstatNoLinks(j.root, dir); err != nil || !info.IsDir() {
			continue
		}
		if err := hostfs.SyncDir(filepath.Join(j.root.Name(), dir)); err != nil {
			return err
		}
	}
	data, err := encoding.Marshal(journal{Version: journalVersion, Stage: j.Stage, Steps: steps})
	if err != nil {
		return err
	}
	if err := hostfs.WriteDurably(j.file, data); err != nil {
		return err
	}
	j.Steps = steps
	checkpoint()
	return nil
}

// run has fill write the new files to the stage, and then takes all the steps or none.
func (j *journal) run(ctx context.Context, steps []step, fill func() error) error {
	if err := j.write(nil); err != nil {
		return err
	}
	if err := j.advance(ctx, steps, fill); err != nil {
		if undoErr := j.rollBack(); undoErr != nil {
			return errors.Join(err, fmt.Errorf("undo the apply: %w", undoErr))
		}
		return err
	}
	if err := j.clear(); err != nil {
		return fmt.Errorf("all changes are applied, but %s remains: %w", j.Stage, err)
	}
	return nil
}

// advance makes and fills the stage, records the steps, and takes them. Its final write commits the Apply.
func (j *journal) advance(ctx context.Context, steps []step, fill func() error) error {
	if err := j.root.Mkdir(j.Stage, 0o700); err != nil {
		return err
	}
	checkpoint()
	if err := j.root.WriteFile(j.Stage+"/"+ignoreFile, []byte("*\n"), 0o600); err != nil {
		return err
	}
	if err := fill(); err != nil {
		return err
	}
	if err := j.write(steps); err != nil {
		return err
	}
	for _, s := range steps {
		if err := ctx.Err(); err != nil {
			return err
		}
		if err := j.applyStep(s); err != nil {
			return &Error{[]*FileError{{s.Path, fileops.Cause(err)}}}
		}
		checkpoint()
	}
	return j.write(nil)
}

// rollBack undoes the steps, last first. It can itself be interrupted and repeated. It keeps the journal and
// the old files for as long as any file cannot be put back.
func (j *journal) rollBack() error {
	var stuck Error
	named := map[string]bool{}
	for _, s := range slices.Backward(j.Steps) {
		if err := j.undo(s); err != nil && !named[s.Path] {
			named[s.Path] = true
			stuck.add(s.Path, fileops.Cause(err))
		}
		checkpoint()
	}
	if len(stuck.Files) > 0 {
		return fmt.Errorf("move these away, and try again: %w", &stuck)
	}
	if len(j.Steps) > 0 {
		if err := j.write(nil); err != nil {
			return err
		}
	}
	return j.clear()
}

// clear removes the stage, and then the journal.
func (j *journal) clear() error {
	removeErr := j.root.RemoveAll(j.Stage)
	syncErr := hostfs.SyncDir(j.root.Name())
	if err := errors.Join(removeErr, syncErr); err != nil {
		return err
	}
	checkpoint()
	return os.Remove(j.file)
}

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

// checkpoint is passed after each thing that a crash could follow. Tests stop there.
var checkpoint = func() {}

// A journal is the store's record of an Apply in progress.
type journal struct {
	file string
	root *os.Root

	Version int `cbor:"version"`
	// Stage is a directory in the checkout, since a rename cannot leave a filesystem.
	// It holds the new files until they go in, and the old ones once they are out.
	Stage string `cbor:"stage"`
	// Steps are listed only while some may have been taken and others not.
	Steps []step `cbor:"steps"`
}

// valid is false for a step that could not be undone, since the stage would then go with an old file in it.
func (j *journal) valid() bool {
	return filepath.Base(j.Stage) == j.Stage && strings.HasPrefix(j.Stage, stagePrefix) &&
		!slices.ContainsFunc(j.Steps, func(s step) bool { return s.Do < takeOut || s.Do > makeDir })
}

func (w *Workspace) journalFile() string {
	return filepath.Join(w.catalog.Dir(), journalsDir, w.key()+".journal")
}

// alone runs work on a settled checkout, which no other user of the store is reading or writing.
func (w *Workspace) alone(ctx context.Context, work func() error) error {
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
	if err := w.settle(); err != nil {
		return fmt.Errorf("undo an interrupted apply: %w", err)
	}
	return work()
}

func (w *Workspace) settle() error {
	j := &journal{file: w.journalFile()}
	data, err := os.ReadFile(j.file)
	if err != nil {
		return ignoreAbsent(err)
	}
	if err = decode(j.file, data, journalVersion, j); errors.Is(err, errors.ErrUnsupported) {
		return err
	}
	if err != nil || !j.valid() {
		return objects.Corrupt("%s is malformed; check the checkout, and remove that file", j.file)
	}
	if j.root, err = hostfs.OpenRoot(w.record.Dir); err != nil {
		return ignoreAbsent(err) // the journal waits for a checkout that comes back
	}
	defer j.root.Close()
	if _, err := j.root.Lstat(j.Stage); errors.Is(err, fs.ErrNotExist) && len(j.Steps) > 0 {
		return errors.Join(fmt.Errorf("%s was removed, with the old files; the checkout may hold some of the changes", j.Stage), os.Remove(j.file))
	}
	return j.rollBack()
}

// write makes all steps so far durable, and then the journal.
func (j *journal) write(steps []step) error {
	dirs := map[string]bool{".": true, j.Stage: true}
	for _, s := range j.Steps {
		dirs[path.Dir(s.Path)] = true
	}
	for dir := range dirs {
		if info, err := lstatDirectly(j.root, dir); err != nil || !info.IsDir() {
			continue
		}
		if err := hostfs.SyncDir(filepath.Join(j.root.Name(), dir)); err != nil {
			return err
		}
	}
	data, err := encoding.Marshal(journal{Version: journalVersion, Stage: j.Stage, Steps: steps})
	if err == nil {
		err = hostfs.WriteDurably(j.file, data)
	}
	if err == nil {
		j.Steps = steps
		checkpoint()
	}
	return err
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
		if err := j.take(s); err != nil {
			return &Error{[]*FileError{{s.Path, fileops.Cause(err)}}}
		}
		checkpoint()
	}
	return j.write(nil)
}

// rollBack can itself be cut short and repeated. It keeps the journal and the old
// files for as long as any cannot go back.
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

func (j *journal) clear() error {
	if err := errors.Join(j.root.RemoveAll(j.Stage), hostfs.SyncDir(j.root.Name())); err != nil {
		return err
	}
	checkpoint()
	return os.Remove(j.file)
}

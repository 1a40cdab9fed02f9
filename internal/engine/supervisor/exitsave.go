//go:build linux

package supervisor

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox/internal/store/tree"
	"github.com/sandbox/sandbox/provider"
)

// These are names of files in a plan's Work.
const (
	// ExitArchiveFile holds the complete output of the Dump command of a save on exit.
	ExitArchiveFile = "will"
	// PartSuffix ends the name of ExitArchiveFile until the file is complete.
	PartSuffix = ".part"
)

// MaxExitSaveTime is the most time that a save on exit may take.
const MaxExitSaveTime = time.Minute

// A ExitSave describes the save on exit: how a guest's files are kept when its owner has gone, or has stopped it.
type ExitSave struct {
	// Mark is the path of a file on the host. Nothing is saved unless that file exists.
	Mark string
	// Time is how long the guest has to write out its files and end.
	Time time.Duration
	// Halt and Dump, if set, are commands that save the files of a guest that cannot do so itself. Halt stops the guest,
	// and the output of Dump is kept as [ExitArchiveFile].
	Halt, Dump []string
}

// timeout returns how long the save may take.
func (w ExitSave) timeout() time.Duration { return min(w.Time, MaxExitSaveTime) }

// isWanted reports whether the owner wants the guest's files saved.
func (w ExitSave) isWanted() bool {
	_, err := os.Stat(w.Mark)
	return err == nil
}

// saveOnExit runs once the owner has closed the control socket. It writes the exit archive or, if there is no Dump
// command, gives the guest time to write out its files. If the guest ends first, Run returns without waiting for
// saveOnExit.
func (s *supervisor) saveOnExit() {
	if !s.ExitSave.isWanted() {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), s.ExitSave.timeout())
	defer cancel()
	if s.ExitSave.Dump != nil {
		go func() {
			defer cancel()
			_ = s.writeExitArchive(ctx) // a salvage sees the failure, since ExitArchiveFile is absent
		}()
	}
	<-ctx.Done()
}

// writeExitArchive stops the guest, and stores the output of the Dump command as [ExitArchiveFile]. The file gets that
// name only when it is complete and synced.
func (s *supervisor) writeExitArchive(ctx context.Context) error {
	s.requestMu.Lock()
	defer s.requestMu.Unlock()
	if err := s.runHelper(ctx, s.ExitSave.Halt, os.Stdout); err != nil {
		return err
	}
	archive := filepath.Join(s.Work, ExitArchiveFile)
	file, err := os.OpenFile(archive+PartSuffix, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	defer file.Close()
	r, w, err := os.Pipe()
	if err != nil {
		return err
	}
	copied := make(chan error, 1)
	go func() {
		defer r.Close()
		copied <- (&tree.Copier{FindHoles: true}).Copy(sparseFile{file}, r)
	}()
	dumpErr := s.runHelper(ctx, s.ExitSave.Dump, w)
	closeErr := w.Close()
	copyErr := <-copied
	if err := errors.Join(dumpErr, closeErr, copyErr); err != nil {
		return err
	}
	if err := file.Sync(); err != nil {
		return err
	}
	return os.Rename(file.Name(), archive)
}

// A sparseFile is a [provider.TreeWriter] for the contents of one file. It keeps holes as holes.
type sparseFile struct{ *os.File }

func (sparseFile) Entry(provider.Entry) error { return errors.ErrUnsupported }

func (f sparseFile) Data(p []byte) error {
	_, err := f.Write(p)
	return err
}

func (f sparseFile) Hole(size int64) error {
	end, err := f.Seek(size, io.SeekCurrent)
	if err != nil {
		return err
	}
	return f.Truncate(end)
}

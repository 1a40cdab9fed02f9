package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// openFile opens the existing file of the log id.
func (s *Store) openFile(id string, flag int) (*os.File, error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(s.path(id), flag, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: log %s", ErrNotFound, id)
	}
	return file, err
}

// resume opens the log id for writing, and records a gap if the last run was not closed. If onlyAfterCrash is set and
// the last run was closed, resume returns nil.
func (s *Store) resume(ctx context.Context, id string, onlyAfterCrash bool) (*openLog, error) {
	lock, err := s.lock(id)
	if err != nil {
		return nil, err
	}
	file, err := s.openFile(id, os.O_RDWR)
	if err != nil {
		hostfs.RemoveLock(lock)
		return nil, err
	}
	w := writer{file: file, signer: s.signer, at: startOf(id), newName: file.Name()}
	gap, err := w.findEnd(ctx, file)
	isNothingToDo := err == nil && gap == nil && onlyAfterCrash
	if isNothingToDo || errors.Is(err, ErrTampered) {
		hostfs.RemoveLock(lock)
		closeErr := file.Close()
		return nil, errors.Join(err, closeErr)
	}
	// fail leaves the lock's file in place, so that Recover tries again.
	fail := func(err error) error {
		closeErr := file.Close()
		unlockErr := lock.Close()
		return errors.Join(err, closeErr, unlockErr)
	}
	if err != nil {
		return nil, fail(err)
	}
	if err := w.dropTail(); err != nil {
		return nil, fail(err)
	}
	l := s.newLog(w, lock)
	if gap != nil {
		if _, err := l.Append(*gap); err != nil {
			closeErr := l.Close("it could not be resumed")
			return nil, errors.Join(err, closeErr)
		}
	}
	return l, nil
}

// findEnd puts the writer after the last seal in file. If the run was not closed there, it returns the gap to record.
func (w *writer) findEnd(ctx context.Context, file *os.File) (*Record, error) {
	s, err := scanLog(ctx, file, w.at.log)
	if err != nil {
		return nil, err
	}
	if s.sealed.offset > 0 {
		w.at = s.sealed.position
		w.head = s.sealed.head
		w.namesKey = s.sealed.key.equal(w.signer.key)
	}
	if s.isClosed() {
		return nil, nil
	}
	reason := "its writer stopped without closing it"
	if info, err := file.Stat(); err == nil && info.Size() > w.at.offset {
		reason += fmt.Sprintf(", and %d bytes of an unfinished write were dropped", info.Size()-w.at.offset)
	}
	return &Record{Action: Action{Kind: Gap, Op: Crash}, Reason: reason}, nil
}

// scanLog scans a store's file of the log id. Unlike a bundle, the file may end in an unfinished write.
func scanLog(ctx context.Context, file *os.File, id string) (*scan, error) {
	s := new(scan)
	err := s.run(contextReader{ctx, io.NewSectionReader(file, 0, everything)})
	switch {
	case errors.Is(err, ErrTruncated):
		err = nil
	case errors.Is(err, ErrTampered):
		torn, readErr := isTorn(contextReader{ctx, io.NewSectionReader(file, s.sealed.offset, everything)})
		if readErr != nil {
			err = readErr
		} else if torn {
			s.last = nil
			err = s.checkSealed()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("log %s: %w", id, err)
	}
	if s.sealed.offset > 0 && s.sealed.log != id {
		return nil, fmt.Errorf("%w: the file of log %s holds log %s", ErrTampered, id, s.sealed.log)
	}
	return s, nil
}

// A contextReader fails once its context has ended.
type contextReader struct {
	ctx context.Context
	io.Reader
}

func (r contextReader) Read(p []byte) (int, error) {
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	return r.Reader.Read(p)
}

// recover closes the log id if its last run was not closed. It fails with [ErrInUse] if the log has a live writer.
func (s *Store) recover(ctx context.Context, id string) error {
	l, err := s.resume(ctx, id, true)
	if l == nil {
		return err
	}
	return l.Close("it was closed after a crash")
}

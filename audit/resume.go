package audit

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

func (s *Store) openFile(id string, flag int) (*os.File, error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	file, err := os.OpenFile(s.path(id), flag, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("log %s %w", id, ErrNotFound)
	}
	return file, err
}

// resume returns nil for a log that was closed, if onlyAfterCrash is set.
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
	if errors.Is(err, ErrTampered) || err == nil && gap == nil && onlyAfterCrash {
		hostfs.RemoveLock(lock)
		return nil, errors.Join(err, file.Close())
	}
	if err == nil {
		err = w.dropTail()
	}
	if err != nil {
		return nil, errors.Join(err, file.Close(), lock.Close())
	}
	l := s.newLog(w, lock)
	if gap != nil {
		if _, err := l.Append(*gap); err != nil {
			return nil, errors.Join(err, l.Close("it could not be resumed"))
		}
	}
	return l, nil
}

// findEnd puts the writer after the last seal, and returns a gap if the run was not closed there.
func (w *writer) findEnd(ctx context.Context, file *os.File) (*Record, error) {
	s, err := scanLog(ctx, file, w.at.log)
	if err != nil {
		return nil, err
	}
	if s.sealed.offset > 0 {
		w.at, w.head, w.namesKey = s.sealed.position, s.sealed.head, s.sealed.key.equal(w.signer.key)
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

// scanLog reads a store's file, which may end in a write that is not finished.
func scanLog(ctx context.Context, file *os.File, id string) (*scan, error) {
	s := new(scan)
	err := s.run(contextReader{ctx, io.NewSectionReader(file, 0, everything)})
	switch {
	case errors.Is(err, ErrTruncated):
		err = nil
	case errors.Is(err, ErrTampered):
		if torn, readErr := isTorn(contextReader{ctx, io.NewSectionReader(file, s.sealed.offset, everything)}); torn || readErr != nil {
			s.last, err = nil, cmp.Or(readErr, s.checkSealed())
		}
	}
	if err == nil && s.sealed.offset > 0 && s.sealed.log != id {
		err = fmt.Errorf("%w: the file holds log %s", ErrTampered, s.sealed.log)
	}
	if err != nil {
		return nil, fmt.Errorf("log %s: %w", id, err)
	}
	return s, nil
}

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

func (s *Store) recover(ctx context.Context, id string) error {
	l, err := s.resume(ctx, id, true)
	if l == nil {
		return err
	}
	return l.Close("it was closed after a crash")
}

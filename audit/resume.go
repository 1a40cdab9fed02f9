package audit

import (
	"bytes"
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/sandbox/sandbox/internal/hostfs"
)

// Resume opens a log for another run. If the last one was not closed, it drops a
// write that was not finished, and records a [Crash]. Any other damage that it
// meets is [ErrTampered], and the file is left as it is.
func (s *Store) Resume(ctx context.Context, id string) (*Log, error) {
	l, _, err := s.resume(ctx, id)
	return l, err
}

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

func (s *Store) resume(ctx context.Context, id string) (_ *Log, hadCrashed bool, err error) {
	lock, err := s.lock(id)
	if err != nil {
		return nil, false, err
	}
	file, err := s.openFile(id, os.O_RDWR)
	if err != nil {
		hostfs.RemoveLock(lock)
		return nil, false, err
	}
	w := writer{file: file, signer: s.signer, at: position{log: id}, newName: file.Name()}
	gap, err := w.findEnd(ctx, file)
	if err == nil {
		err = w.dropTail()
	}
	if err != nil {
		if file.Close(); errors.Is(err, ErrTampered) {
			hostfs.RemoveLock(lock)
		} else {
			lock.Close()
		}
		return nil, false, fmt.Errorf("log %s: %w", id, err)
	}
	l := s.newLog(w, lock)
	if gap != nil {
		if _, err := l.Append(*gap); err != nil {
			return nil, false, errors.Join(err, l.Close("it could not be resumed"))
		}
	}
	return l, gap != nil, nil
}

// findEnd puts the writer after the last seal, and returns a gap if the run was not closed there.
func (w *writer) findEnd(ctx context.Context, file *os.File) (*Record, error) {
	info, err := file.Stat()
	if err != nil || w.findOwnEnd(file, info.Size()) {
		return nil, err
	}
	s, err := scanLog(ctx, file, w.at.log)
	if err != nil {
		return nil, err
	}
	if s.sealed.offset > 0 {
		w.at, w.head, w.namesKey = s.sealed.position, s.sealed.head, s.sealed.key.equal(w.signer.key)
	}
	if s.last != nil && s.sealed.kind == End {
		return nil, nil
	}
	reason := "its writer stopped without closing it"
	if dropped := info.Size() - w.at.offset; dropped > 0 {
		reason += fmt.Sprintf(", and %d bytes of an unfinished write were dropped", dropped)
	}
	return &Record{Action: Action{Kind: Gap, Op: Crash}, Reason: reason}, nil
}

// findOwnEnd spares a long log from being read, if this key closed it. The chain goes
// on from what was signed, so a change before that still fails verification.
func (w *writer) findOwnEnd(file io.ReaderAt, size int64) bool {
	tail := make([]byte, min(size, 64<<10))
	if _, err := file.ReadAt(tail, size-int64(len(tail))); err != nil {
		return false
	}
	lines := bytes.SplitAfter(tail, []byte("\n"))
	n := len(lines) - 1
	if n < 3 || len(lines[n]) > 0 || !bytes.Contains(lines[n-3], []byte(`Z","kind":"end"`)) {
		return false
	}
	head, isSeal := parseSeal(lines[n-2], sealTag)
	last, isLast := parseSeal(lines[n-1], lastTag)
	hash, err := hex.DecodeString(last.Hash)
	if !isSeal || !isLast || last.Log != w.at.log || err != nil || len(hash) != len(chain{}) || !last.isSigned(lastTag, w.signer.key) {
		return false
	}
	w.at, w.head, w.namesKey = position{last.Log, size - int64(len(lines[n-1])), last.Records, chain(hash)}, head, true
	return true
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
	return s, err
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

// Recover closes a log if its writer has died. Export does that too, when it must.
func (s *Store) Recover(ctx context.Context, id string) error {
	if _, err := os.Stat(s.lockPath(id)); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err := s.recover(ctx, id); !errors.Is(err, ErrInUse) && !errors.Is(err, ErrNotFound) {
		return err
	}
	return nil
}

func (s *Store) recover(ctx context.Context, id string) error {
	l, hadCrashed, err := s.resume(ctx, id)
	switch {
	case err != nil:
		return err
	case hadCrashed:
		return l.Close("it was closed after a crash")
	}
	return l.Close("it had ended already")
}

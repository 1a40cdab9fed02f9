package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
)

// Export writes a log as a bundle, which is one file. That of a running sandbox goes
// as far as its last durable record, and needs the key that the log is being signed with.
func (s *Store) Export(ctx context.Context, id string, w io.Writer) error {
	file, found, err := s.settled(ctx, id)
	if err != nil {
		return err
	}
	defer file.Close()
	if found.last == nil {
		if !found.sealed.key.equal(s.signer.key) {
			return fmt.Errorf("log %s is %w, under another key; export it there, or once it has ended", id, ErrInUse)
		}
		last, err := found.sealed.sign(lastTag, s.signer)
		if err != nil {
			return err
		}
		found.last = last.line(lastTag)
	}
	if _, err := io.Copy(w, contextReader{ctx, io.NewSectionReader(file, 0, found.sealed.offset)}); err != nil {
		return err
	}
	_, err = w.Write(found.last)
	return err
}

// Head returns a log's latest.
func (s *Store) Head(ctx context.Context, id string) (Head, error) {
	if l, isOurs := s.open.Load(id); isOurs {
		if head, err := l.(*openLog).Sync(); err == nil && head.Records > 0 {
			return head, nil
		}
	}
	file, found, err := s.settled(ctx, id)
	if err != nil {
		return Head{}, err
	}
	return found.sealed.head, file.Close()
}

// settled reads a log, after closing it if its writer has died.
func (s *Store) settled(ctx context.Context, id string) (*os.File, *scan, error) {
	if l, isOurs := s.open.Load(id); isOurs {
		_, _ = l.(*openLog).Sync() // what it has written stands
	}
	file, err := s.openFile(id, os.O_RDONLY)
	if err != nil {
		return nil, nil, err
	}
	found, err := scanLog(ctx, file, id)
	// A writer that resumes the log meanwhile replaces its last line, which can look like damage.
	if err == nil && !found.isClosed() || errors.Is(err, ErrTampered) {
		if err = s.recover(ctx, id); err == nil || errors.Is(err, ErrInUse) {
			found, err = scanLog(ctx, file, id)
		}
	}
	if err == nil && found.sealed.offset == 0 {
		err = fmt.Errorf("log %s is %w, and has no record yet", id, ErrInUse)
	}
	if err != nil {
		file.Close()
		return nil, nil, err
	}
	return file, found, nil
}

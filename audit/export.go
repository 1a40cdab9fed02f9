package audit

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
)

// Export writes the log id to w as a bundle. The bundle of a running sandbox goes as far as the last durable record,
// and can be exported only by a store with the key that the log is being signed with.
func (s *Store) Export(ctx context.Context, id string, w io.Writer) error {
	file, found, err := s.openScanned(ctx, id)
	if err != nil {
		return err
	}
	defer file.Close()
	if found.last == nil {
		if !found.sealed.key.equal(s.signer.key) {
			return fmt.Errorf("%w: log %s is being written under another key; export it there, or once it has ended",
				ErrInUse, id)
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

// Head returns the latest head of the log id.
func (s *Store) Head(ctx context.Context, id string) (Head, error) {
	if l, isOurs := s.open.Load(id); isOurs {
		if head, err := l.(*openLog).Sync(); err == nil && head.Records > 0 {
			return head, nil
		}
	}
	file, found, err := s.openScanned(ctx, id)
	if err != nil {
		return Head{}, err
	}
	return found.sealed.head, file.Close()
}

// openScanned opens and scans the log id for reading. The caller closes the file.
func (s *Store) openScanned(ctx context.Context, id string) (*os.File, *scan, error) {
	if l, isOurs := s.open.Load(id); isOurs {
		_, _ = l.(*openLog).Sync() // after a failure, the records already on the disk are still valid
	}
	file, err := s.openFile(id, os.O_RDONLY)
	if err != nil {
		return nil, nil, err
	}
	found, err := s.scanAndRecover(ctx, file, id)
	if err != nil {
		file.Close()
		return nil, nil, err
	}
	if found.sealed.offset == 0 {
		file.Close()
		return nil, nil, fmt.Errorf("%w: log %s has no record yet", ErrInUse, id)
	}
	return file, found, nil
}

// scanAndRecover scans the file of the log id. If the log's writer has died, the log is closed and scanned again.
func (s *Store) scanAndRecover(ctx context.Context, file *os.File, id string) (*scan, error) {
	found, err := scanLog(ctx, file, id)
	isUnclosed := err == nil && !found.isClosed()
	// A writer that resumes the log during the scan replaces the last line, which can look like damage.
	if !isUnclosed && !errors.Is(err, ErrTampered) {
		return found, err
	}
	if err := s.recover(ctx, id); err != nil && !errors.Is(err, ErrInUse) {
		return nil, err
	}
	return scanLog(ctx, file, id)
}

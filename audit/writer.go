package audit

import (
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A logFile is an [*os.File], unless a test has wrapped the file to inject faults.
type logFile interface {
	io.WriterAt
	io.Closer
	Sync() error
	Truncate(size int64) error
}

// A writer adds to a log's file, one sealed write at a time.
type writer struct {
	file   logFile
	signer signer
	// at is the end of what is on the disk, and head is the last seal there.
	at   position
	head Head
	// namesKey says that the file's last key line has the signer's key.
	namesKey bool
	// newName, if set, is the file's path, which is not yet durable in its directory.
	newName string
}

// write adds lines and a seal to the file, durably. If isLast is set, the last line follows. After a failure the
// writer's position is unchanged.
func (w *writer) write(lines [][]byte, isLast bool) error {
	at := w.at
	var batch []byte
	add := func(line []byte) {
		at.advance(line)
		batch = append(batch, line...)
	}
	if at.offset == 0 {
		add(headerLine(at.version, at.log))
	}
	if !w.namesKey {
		add(keyLine(w.signer.key))
	}
	for _, line := range lines {
		add(line)
	}
	at.records += int64(len(lines))
	head, err := at.sign(sealTag, w.signer)
	if err != nil {
		return err
	}
	add(head.line(sealTag))
	if isLast {
		last, err := at.sign(lastTag, w.signer)
		if err != nil {
			return err
		}
		batch = append(batch, last.line(lastTag)...)
	}
	if err := w.put(batch); err != nil {
		_ = w.dropTail() // the caller tries this again before the next write
		return err
	}
	w.at = at
	w.head = head
	w.namesKey = true
	return nil
}

// put writes batch after the last seal, and makes the batch and the file's name durable.
func (w *writer) put(batch []byte) error {
	if _, err := w.file.WriteAt(batch, w.at.offset); err != nil {
		return err
	}
	if err := w.file.Sync(); err != nil {
		return err
	}
	if w.newName == "" {
		return nil
	}
	if err := hostfs.SyncDir(filepath.Dir(w.newName)); err != nil {
		return err
	}
	w.newName = ""
	return nil
}

// dropTail removes everything after the last seal. Otherwise a power cut could mix those bytes with the next write.
func (w *writer) dropTail() error {
	if err := w.file.Truncate(w.at.offset); err != nil {
		return err
	}
	return w.file.Sync()
}

// move renames the file. It closes the file meanwhile, since not every system can rename an open file.
func (w *writer) move(from, to string) error {
	if err := w.file.Close(); err != nil {
		return err
	}
	renameErr := os.Rename(from, to)
	if renameErr != nil {
		to = from
	}
	file, err := os.OpenFile(to, os.O_RDWR, 0)
	if err != nil {
		return errors.Join(renameErr, err)
	}
	w.file = file
	w.newName = to
	return renameErr
}

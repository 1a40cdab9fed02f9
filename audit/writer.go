package audit

import (
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/sandbox/sandbox/internal/sys/hostfs"
)

// A logFile is an [*os.File], unless a test has put faults in the way.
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
	// at is the end of what is on the disk, and head its last seal.
	at   position
	head Head
	// namesKey says that the file already has the signer's key in force.
	namesKey bool
	// newName, if set, is the file's path, which its directory could still forget.
	newName string
}

// write makes lines durable, or leaves the position as it was.
func (w *writer) write(lines [][]byte, isLast bool) error {
	at, batch := w.at, []byte(nil)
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
	if add(head.line(sealTag)); isLast {
		last, err := at.sign(lastTag, w.signer)
		if err != nil {
			return err
		}
		batch = append(batch, last.line(lastTag)...)
	}
	if err := w.put(batch); err != nil {
		return err
	}
	w.at, w.head, w.namesKey = at, head, true
	return nil
}

func (w *writer) put(batch []byte) error {
	_, err := w.file.WriteAt(batch, w.at.offset)
	if err == nil {
		err = w.file.Sync()
	}
	if err == nil && w.newName != "" {
		err = hostfs.SyncDir(filepath.Dir(w.newName))
	}
	if err != nil {
		_ = w.dropTail() // it is tried again before the next write
		return err
	}
	w.newName = ""
	return nil
}

// dropTail removes all after the last seal. Otherwise a power cut could mix it with the next write.
func (w *writer) dropTail() error {
	if err := w.file.Truncate(w.at.offset); err != nil {
		return err
	}
	return w.file.Sync()
}

// move closes the file meanwhile, since not every system can rename an open one.
func (w *writer) move(from, to string) error {
	if err := w.file.Close(); err != nil {
		return err
	}
	renameErr := os.Rename(from, to)
	if renameErr != nil {
		to = from
	}
	file, err := os.OpenFile(to, os.O_RDWR, 0)
	if err == nil {
		w.file, w.newName = file, to
	}
	return errors.Join(renameErr, err)
}

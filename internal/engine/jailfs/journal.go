package jailfs

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io/fs"
	"os"
	"sync"
)

// journalSuffix makes the name of a layer's journal from that of its upper directory.
const journalSuffix = ".journal"

// The kinds of a journal's records.
const (
	hiddenRecord  = 'h' // a path of the lower directory that no longer shows
	damagedRecord = 'd' // a damageKey
)

// A journal holds what a layer's upper directory does not show, for a process that finds the layer after its
// owner has died. A record is a CRC-32, then the kind and the text that the CRC covers, then a NUL. The CRC is
// there because a record that a power cut or a full disk has cut short could name another path.
type journal struct {
	path string

	mu sync.Mutex // guards the fields below
	// file is nil until the first record.
	file *os.File
	// size is where the last whole record ends, and synced how much of that is on the disk.
	size, synced int64
	isClosed     bool
}

// add appends a record, without syncing it.
func (j *journal) add(kind byte, text string) (err error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.isClosed {
		return fs.ErrClosed
	}
	if j.file == nil {
		j.file, err = os.OpenFile(j.path, os.O_WRONLY|os.O_CREATE, 0o600)
		if err != nil {
			return err
		}
	}
	body := append([]byte{kind}, text...)
	record := binary.BigEndian.AppendUint32(nil, crc32.ChecksumIEEE(body))
	record = append(append(record, body...), 0)
	if _, err := j.file.WriteAt(record, j.size); err != nil {
		return err
	}
	j.size += int64(len(record))
	return nil
}

// sync makes the records durable, but not the journal's own name.
func (j *journal) sync() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.synced == j.size {
		return nil
	}
	if err := j.file.Sync(); err != nil {
		return err
	}
	j.synced = j.size
	return nil
}

func (j *journal) close() {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.isClosed = true
	if j.file != nil {
		j.file.Close()
	}
}

// replay calls visit for each record of a journal that another process wrote, up to the first that is not whole.
func (j *journal) replay(visit func(kind byte, text string)) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	records, err := os.ReadFile(j.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	for len(records) > crc32.Size {
		body, rest, isEnded := bytes.Cut(records[crc32.Size:], []byte{0})
		if !isEnded || len(body) == 0 || crc32.ChecksumIEEE(body) != binary.BigEndian.Uint32(records) {
			break
		}
		visit(body[0], string(body[1:]))
		j.size += int64(len(records) - len(rest))
		records = rest
	}
	j.synced = j.size
	return nil
}

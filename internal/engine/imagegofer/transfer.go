//go:build linux

package imagegofer

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
)

const (
	// maxParallel bounds the transfers in a batch. A page that the guest is waiting for comes in the next batch, so a
	// larger one would delay it.
	maxParallel = 4
	maxRanges   = maxTransfer / 4096

	// endOfFile is the status of a read that has stopped there.
	endOfFile = -1
)

var errMalformed = errors.New("the kernel's transfer is malformed")

// These are the records in a window, in the machine's byte order. A batch has a header, and then each transfer with its
// spans. An answer has eight bytes of zeros, and then a completion for each transfer.
type (
	readHeader   struct{ _ [8]byte }
	readTransfer struct {
		ID, _         uint32
		Offset        int64
		Shared, Spans uint32
	}
	writeHeader struct {
		_, IsFinished uint32
		_             uint64
	}
	writeTransfer struct{ ID, Shared, Spans, _ uint32 }
	// A span is a part of a shared file.
	span       struct{ Start, End int64 }
	completion struct {
		ID, Bytes uint32
		Status    int32
	}
)

// An imageFile is one file of the image, which is being read or written.
type imageFile struct {
	*gofer
	number uint32
	size   int64
	buffer []byte
}

// readSpans reads the spans of a transfer, and returns them with their total length.
func readSpans(message io.Reader, count uint32) (spans []span, total int64, _ error) {
	if count > maxRanges {
		return nil, 0, errMalformed
	}
	spans = make([]span, count)
	if err := binary.Read(message, binary.NativeEndian, spans); err != nil {
		return nil, 0, err
	}
	for _, s := range spans {
		if s.Start < 0 || s.End < s.Start || s.End-s.Start > maxTransfer-total {
			return nil, 0, errMalformed
		}
		total += s.End - s.Start
	}
	return spans, total, nil
}

func encodeAnswer(completions []completion) ([]byte, uint32, error) {
	answer, err := binary.Append(make([]byte, 8), binary.NativeEndian, completions)
	return answer, uint32(len(completions)), err
}

// read is the batchHandler of a file that is being read. It asks for all the transfers first, so that the server
// decrypts one while this process copies another.
func (f *imageFile) read(message *bytes.Reader, count uint32) ([]byte, uint32, error) {
	if count > maxParallel || binary.Read(message, binary.NativeEndian, new(readHeader)) != nil {
		return nil, 0, errMalformed
	}
	f.serverMu.Lock()
	defer f.serverMu.Unlock()
	transfers := make([]readTransfer, count)
	spans := make([][]span, count)
	completions := make([]completion, count)
	for i := range transfers {
		t := &transfers[i]
		if binary.Read(message, binary.NativeEndian, t) != nil || t.Offset < 0 {
			return nil, 0, errMalformed
		}
		var total int64
		var err error
		if spans[i], total, err = readSpans(message, t.Spans); err != nil {
			return nil, 0, err
		}
		length := max(0, min(total, f.size-t.Offset))
		completions[i] = completion{ID: t.ID, Bytes: uint32(length)}
		if length < total {
			completions[i].Status = endOfFile
		}
		if length == 0 {
			continue
		}
		if err := f.sendLocked(request{opRead, f.number, t.Offset, uint32(length)}, nil); err != nil {
			return nil, 0, err
		}
	}
	for i, t := range transfers {
		if err := f.receiveLocked(t.Shared, spans[i], completions[i].Bytes); err != nil {
			return nil, 0, err
		}
	}
	return encodeAnswer(completions)
}

// receiveLocked copies length bytes from the server to spans of a shared file. The caller holds serverMu.
func (f *imageFile) receiveLocked(shared uint32, spans []span, length uint32) error {
	data := f.buffer[:length]
	if _, err := io.ReadFull(f.server, data); err != nil {
		return err
	}
	for _, s := range spans {
		n, err := f.sharedFile(shared).WriteAt(data[:min(s.End-s.Start, int64(len(data)))], s.Start)
		if err != nil {
			return err
		}
		data = data[n:]
	}
	return nil
}

// write is the batchHandler of a file that is being written.
func (f *imageFile) write(message *bytes.Reader, count uint32) ([]byte, uint32, error) {
	var header writeHeader
	if count > maxParallel || binary.Read(message, binary.NativeEndian, &header) != nil {
		return nil, 0, errMalformed
	}
	f.serverMu.Lock()
	defer f.serverMu.Unlock()
	completions := make([]completion, count)
	for i := range completions {
		var err error
		if completions[i], err = f.writeOneLocked(message); err != nil {
			return nil, 0, err
		}
	}
	if header.IsFinished != 0 {
		if _, err := f.askLocked(request{Op: opFinish, File: f.number}, nil); err != nil {
			return nil, 0, err
		}
	}
	return encodeAnswer(completions)
}

// writeOneLocked sends the next transfer in message to the server. The caller holds serverMu.
func (f *imageFile) writeOneLocked(message io.Reader) (completion, error) {
	var t writeTransfer
	if err := binary.Read(message, binary.NativeEndian, &t); err != nil {
		return completion{}, err
	}
	spans, total, err := readSpans(message, t.Spans)
	if err != nil {
		return completion{}, err
	}
	rest := f.buffer
	for _, s := range spans {
		n, err := f.sharedFile(t.Shared).ReadAt(rest[:s.End-s.Start], s.Start)
		if err != nil {
			return completion{}, err
		}
		rest = rest[n:]
	}
	err = f.sendLocked(request{Op: opAppend, File: f.number, Length: uint32(total)}, f.buffer[:total])
	return completion{ID: t.ID, Bytes: uint32(total)}, err
}

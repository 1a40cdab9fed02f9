package audit

import (
	"bufio"
	"bytes"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// A scan reads and checks a log, with one line in memory at a time. Each seal covers the
// seals before it, so only the last seal that each key made needs its signature checked.
type scan struct {
	// onKey, onRecord and onSeal, if set, are called for each line of their kind.
	onKey    func(key) error
	onRecord func(Record) error
	onSeal   func(Head)

	reader *bufio.Reader
	// line is the current line, and number counts the lines from 1.
	line   []byte
	number int64
	at     position
	// key is the key that the next seal must be signed by.
	key key
	// laterKey is the error for a key of an unknown algorithm. It is returned only at the next seal, whose hash tells
	// such a key from a damaged one.
	laterKey error
	// previous is the tag of the line before, and hasEnded says that the last record was an [End].
	previous string
	hasEnded bool

	// sealed is the state of the scan after the last seal.
	sealed struct {
		position
		head     Head
		key      key
		hasEnded bool
	}
	// last is the line that ended the bundle, if one did.
	last []byte
}

// isClosed reports whether the log's last run was closed.
func (s *scan) isClosed() bool { return s.last != nil && s.sealed.hasEnded }

// tampered returns an [ErrTampered] that says what is wrong with the current line.
func (s *scan) tampered(format string, args ...any) error {
	return fmt.Errorf("%w: line %d %s", ErrTampered, s.number, fmt.Sprintf(format, args...))
}

// next reads a line into s.line. At the end of the input it returns [io.EOF], and s.line has any unfinished line.
func (s *scan) next() error {
	s.line = s.line[:0]
	s.number++
	for {
		part, err := s.reader.ReadSlice('\n')
		s.line = append(s.line, part...)
		if len(s.line) > maxLine {
			return s.tampered("is longer than %d bytes", maxLine)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
}

// run scans all of r. It returns nil only for a whole bundle.
func (s *scan) run(r io.Reader) error {
	s.reader = bufio.NewReaderSize(r, 64<<10)
	start, err := s.reader.Peek(maxHeaderStart)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	if s.at.version, err = versionOf(start); err != nil {
		return err
	}
	for {
		err := s.next()
		switch {
		case s.last != nil && len(s.line) > 0:
			return s.tampered("follows the end of the bundle")
		case s.last != nil && errors.Is(err, io.EOF):
			return nil
		case errors.Is(err, io.EOF):
			return s.explainEnd()
		case err != nil:
			return err
		}
		if err := s.take(tagOf(s.line)); err != nil {
			return err
		}
	}
}

// explainEnd returns the error for input that ends before a last line.
func (s *scan) explainEnd() error {
	if s.number == 1 && !bytes.HasPrefix([]byte(`{"`+headerTag), s.line[:min(len(s.line), len(headerTag)+2)]) {
		return s.tampered("is not the start of an audit bundle")
	}
	if err := s.checkSealed(); err != nil {
		return err
	}
	return fmt.Errorf("%w after record %d", ErrTruncated, s.sealed.records)
}

// checkSealed verifies the signature of the last seal, if there is one.
func (s *scan) checkSealed() error {
	if s.sealed.offset > 0 && !s.sealed.head.isSigned(s.at.version, sealTag, s.sealed.key) {
		return fmt.Errorf("%w: the signature over the first %d records is wrong", ErrTampered, s.sealed.records)
	}
	return nil
}

// take checks that a line with tag may come next, and processes the current line.
func (s *scan) take(tag string) (err error) {
	after := s.previous
	switch {
	case after == "":
		err = s.takeHeader()
	case tag == keyTag && (after == headerTag || after == sealTag):
		err = s.takeKey()
	case tag == recordTag && after != headerTag:
		err = s.takeRecord()
	case tag == sealTag && after == recordTag, tag == lastTag && after == sealTag:
		return s.takeSeal(tag)
	default:
		err = s.tampered("is malformed, or out of place")
	}
	s.at.advance(s.line)
	s.previous = tag
	return err
}

// takeHeader processes the first line. A bundle is signed byte for byte, so it is never decoded as text.
func (s *scan) takeHeader() error {
	var header struct{ Log string }
	_ = json.Unmarshal(s.line, &header) // a malformed line has no id, which is refused below
	switch {
	case bytes.HasPrefix(s.line, []byte("\ufeff")), bytes.HasSuffix(s.line, []byte("\r\n")):
		return s.tampered("has been saved as text, with a byte order mark or CRLF; copy a bundle as a binary file")
	case s.at.version == 0 || !isID(header.Log) || !bytes.Equal(s.line, headerLine(s.at.version, header.Log)):
		return s.tampered("is not the start of an audit bundle")
	}
	s.at.log = header.Log
	return nil
}

// takeKey processes a line that names a key, and verifies the last seal of the key before.
func (s *scan) takeKey() error {
	var line struct{ Key []byte }
	_ = json.Unmarshal(s.line, &line) // a malformed line has no key, which is refused below
	if algorithm := unknownAlgorithm(line.Key); algorithm != nil && bytes.Equal(s.line, keyLine(key{der: line.Key})) {
		s.laterKey = fmt.Errorf(
			"%w: line %d has a key of the algorithm %.80s, which this release does not know; upgrade",
			errors.ErrUnsupported, s.number, algorithm)
		return s.checkSealed()
	}
	public, err := x509.ParsePKIXPublicKey(line.Key)
	if err != nil {
		return s.tampered("is not a key")
	}
	s.key, err = newKey(public)
	if err != nil || !bytes.Equal(s.line, keyLine(s.key)) {
		return s.tampered("is not a key")
	}
	if err := s.checkSealed(); err != nil || s.onKey == nil {
		return err
	}
	return s.onKey(s.key)
}

// takeRecord processes a record's line. Without onRecord it does not decode the line.
func (s *scan) takeRecord() error {
	s.at.records++
	if s.onRecord == nil { // a store reads only lines that it wrote itself, and that the seals vouch for
		// A seal that has lost its own line must not pass for a write that was cut short.
		if bytes.Contains(s.line, []byte(`{"`+sealTag+`":`)) {
			return s.tampered("is not a record")
		}
		_, kind, _ := bytes.Cut(s.line, []byte(`,"kind":`))
		s.hasEnded = bytes.HasPrefix(kind, []byte(`"end"`))
		return nil
	}
	var r Record
	if json.Unmarshal(s.line, &r) != nil {
		return s.tampered("is not a record")
	}
	if r.Seq != s.at.records {
		return s.tampered("has record %d in place of record %d", r.Seq, s.at.records)
	}
	return s.onRecord(r)
}

// takeSeal processes a seal or the last line, according to tag.
func (s *scan) takeSeal(tag string) error {
	head, ok := parseSeal(s.line, tag)
	switch {
	case !ok:
		return s.tampered("is not a seal")
	case !s.at.isAt(head):
		return s.tampered("does not match the lines since record %d", s.sealed.records)
	case s.laterKey != nil:
		return s.laterKey
	case tag == lastTag && !head.isSigned(s.at.version, lastTag, s.key):
		return s.tampered("has a wrong signature")
	case tag == lastTag:
		s.last = bytes.Clone(s.line)
		return s.checkSealed()
	}
	s.at.advance(s.line)
	s.previous = tag
	s.sealed.position = s.at
	s.sealed.head = head
	s.sealed.key = s.key
	s.sealed.hasEnded = s.hasEnded
	if s.onSeal != nil {
		s.onSeal(head)
	}
	return nil
}

// isTorn reports whether rest, which follows the last good seal, could be a single write that a power cut left with
// runs of zeros in it. Only one write can be torn, since each write is on the disk before the next begins.
func isTorn(rest io.Reader) (bool, error) {
	s := scan{reader: bufio.NewReader(rest)}
	var hasHole, isSealed bool
	for {
		err := s.next()
		tag := tagOf(s.line)
		if isSealed && tag != "" && tag != lastTag {
			return false, nil // a second write has begun
		}
		hasHole = hasHole || bytes.IndexByte(s.line, 0) >= 0
		isSealed = isSealed || tag == sealTag
		switch {
		case errors.Is(err, io.EOF):
			return hasHole, nil
		case err != nil && !errors.Is(err, ErrTampered):
			return false, err
		}
	}
}

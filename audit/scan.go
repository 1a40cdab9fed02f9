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

// A scan reads a log, and holds one line of it at a time. Each seal covers the
// ones before it, so only the last that a key made needs its signature checked.
type scan struct {
	onKey    func(key) error
	onRecord func(Record) error
	onSeal   func(Head)

	reader *bufio.Reader
	line   []byte
	number int64
	at     position
	key    key
	// laterKey waits for the next seal, whose hash tells such a key from a damaged one.
	laterKey error
	// previous is the tag of the line before, and hasEnded says that the last record was an end.
	previous string
	hasEnded bool

	// sealed is how things stood after the last seal.
	sealed struct {
		position
		head     Head
		key      key
		hasEnded bool
	}
	// last is the line that ended the bundle, if one did.
	last []byte
}

func (s *scan) isClosed() bool { return s.last != nil && s.sealed.hasEnded }

func (s *scan) tampered(format string, args ...any) error {
	return fmt.Errorf("%w: line %d %s", ErrTampered, s.number, fmt.Sprintf(format, args...))
}

// next returns io.EOF with a line that has no end.
func (s *scan) next() error {
	s.line, s.number = s.line[:0], s.number+1
	for {
		part, err := s.reader.ReadSlice('\n')
		if s.line = append(s.line, part...); len(s.line) > maxLine {
			return s.tampered("is longer than %d bytes", maxLine)
		}
		if !errors.Is(err, bufio.ErrBufferFull) {
			return err
		}
	}
}

func (s *scan) run(r io.Reader) error {
	s.reader = bufio.NewReaderSize(r, 64<<10)
	start, err := s.reader.Peek(maxHeaderStart)
	if err == nil || errors.Is(err, io.EOF) {
		s.at.version, err = versionOf(start)
	}
	if err != nil {
		return err
	}
	for {
		switch err := s.next(); {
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

func (s *scan) explainEnd() error {
	if s.number == 1 && !bytes.HasPrefix([]byte(`{"`+headerTag), s.line[:min(len(s.line), len(headerTag)+2)]) {
		return s.tampered("is not the start of an audit bundle")
	}
	if err := s.checkSealed(); err != nil {
		return err
	}
	return fmt.Errorf("%w after record %d", ErrTruncated, s.sealed.records)
}

func (s *scan) checkSealed() error {
	if s.sealed.offset > 0 && !s.sealed.head.isSigned(s.at.version, sealTag, s.sealed.key) {
		return fmt.Errorf("%w: the signature over its first %d records is wrong", ErrTampered, s.sealed.records)
	}
	return nil
}

func (s *scan) take(tag string) (err error) {
	switch after := s.previous; {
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

func (s *scan) takeHeader() error {
	var header struct{ Log string }
	_ = json.Unmarshal(s.line, &header) // then there is no id
	switch {
	case bytes.HasPrefix(s.line, byteOrderMark), bytes.HasSuffix(s.line, []byte("\r\n")):
		return s.tampered("has been saved as text, with a byte order mark or CRLF; copy a bundle as a binary file")
	case s.at.version == 0 || !isID(header.Log) || !bytes.Equal(s.line, headerLine(s.at.version, header.Log)):
		return s.tampered("is not the start of an audit bundle")
	}
	s.at.log = header.Log
	return nil
}

func (s *scan) takeKey() error {
	var line struct{ Key []byte }
	_ = json.Unmarshal(s.line, &line) // then there is no key
	if algorithm := unknownAlgorithm(line.Key); algorithm != nil && bytes.Equal(s.line, keyLine(key{der: line.Key})) {
		s.laterKey = fmt.Errorf("%w: line %d has a key of the algorithm %.80s, which this release does not know; upgrade", errors.ErrUnsupported, s.number, algorithm)
		return s.checkSealed()
	}
	public, err := x509.ParsePKIXPublicKey(line.Key)
	if err == nil {
		s.key, err = newKey(public)
	}
	if err != nil || !bytes.Equal(s.line, keyLine(s.key)) {
		return s.tampered("is not a key")
	}
	if err := s.checkSealed(); err != nil || s.onKey == nil {
		return err
	}
	return s.onKey(s.key)
}

func (s *scan) takeRecord() error {
	s.at.records++
	if s.onRecord == nil { // a store reads only its own spelling, which the seals vouch for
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
	s.previous, s.sealed.position, s.sealed.head, s.sealed.key, s.sealed.hasEnded = tag, s.at, head, s.key, s.hasEnded
	if s.onSeal != nil {
		s.onSeal(head)
	}
	return nil
}

// isTorn reports whether what follows the last good seal could be one write that a
// power cut left with holes in it. Each write is on the disk before the next begins.
func isTorn(rest io.Reader) (bool, error) {
	s := scan{reader: bufio.NewReader(rest)}
	for hasHole, isSealed := false, false; ; {
		err := s.next()
		tag := tagOf(s.line)
		if hasHole = hasHole || bytes.IndexByte(s.line, 0) >= 0; isSealed && tag != "" && tag != lastTag {
			return false, nil
		}
		switch isSealed = isSealed || tag == sealTag; {
		case errors.Is(err, io.EOF):
			return hasHole, nil
		case err != nil && !errors.Is(err, ErrTampered):
			return false, err
		}
	}
}

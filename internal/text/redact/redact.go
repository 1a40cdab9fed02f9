// Package redact finds secrets in streams, and masks them. It also recognizes credentials that it was never
// told of, by their shapes and names.
//
// What a stream holds back never depends on what the secrets are, or a reader could learn a secret a byte at a
// time from where the stream stalls. A stream holds back a tail of fixed size, and releases the tail wherever
// no secret can continue: at the end of a line, since secrets have no line breaks, and at the end of a message.
package redact

import (
	"bytes"
	"math/bits"
	"slices"
	"strings"
)

const (
	// mask keeps lengths as they were, so that framing stays valid.
	mask    = '*'
	minTail = 256
)

// A Set is texts to look for. None may be empty or hold a line break.
type Set struct {
	texts [][]byte
	tail  int
}

// New returns the set of texts.
func New(texts ...string) Set {
	s := Set{tail: minTail}
	for _, text := range texts {
		s.texts = append(s.texts, []byte(text))
		s.tail = max(s.tail, 1<<bits.Len(uint(len(text))))
	}
	return s
}

// Tail returns a length that is more than that of any text, and says little about them.
func (s Set) Tail() int { return s.tail }

// each calls visit for every occurrence of a text in data, including overlapping occurrences.
func (s Set) each(data []byte, visit func(start int, text []byte)) {
	for _, text := range s.texts {
		for start := 0; ; start++ {
			i := bytes.Index(data[start:], text)
			if i < 0 {
				break
			}
			start += i
			visit(start, text)
		}
	}
}

func fill(data []byte) {
	for i := range data {
		data[i] = mask
	}
}

// String masks a whole text.
func (s Set) String(text string) string {
	masked := []byte(text)
	s.each([]byte(text), func(start int, found []byte) { fill(masked[start : start+len(found)]) })
	return string(masked)
}

// InAnyCase reports whether text holds one of the set, whatever its letters' case.
func (s Set) InAnyCase(text string) bool {
	text = strings.ToLower(text)
	return slices.ContainsFunc(s.texts, func(t []byte) bool { return strings.Contains(text, strings.ToLower(string(t))) })
}

// A window is the part of a stream that has not been released.
type window struct {
	Set
	// found, if set, is told of each occurrence, and nothing is masked.
	found func(text string) error
	// raw ends with the held bytes, of which there are held. Before them are released bytes in which a text may
	// have begun.
	raw  []byte
	held int
}

// push adds data to the window, and appends to out all but the last keep held bytes, masked. If found returns
// an error, push appends nothing.
func (w *window) push(out, data []byte, keep int) (_ []byte, err error) {
	old := len(w.raw)
	w.raw = append(w.raw, data...)
	w.held += len(data)
	// raw[first:last] is released now, and raw[i] goes to out[base+i].
	first, last := len(w.raw)-w.held, len(w.raw)-min(keep, w.held)
	base := len(out) - first
	out = append(out, w.raw[first:last]...)
	w.each(w.raw, func(start int, text []byte) {
		from, to := max(start, first), min(start+len(text), last)
		switch {
		case w.found == nil && from < to:
			fill(out[base+from : base+to])
		case w.found != nil && err == nil && start+len(text) > old:
			err = w.found(string(text))
		}
	})
	if err != nil {
		return out[:base+first], err
	}
	w.held = len(w.raw) - last
	w.raw = append(w.raw[:0], w.raw[max(0, last-w.tail):]...)
	return out, nil
}

// pushLines is push that holds back only what follows the last line break, and at most the tail.
func (w *window) pushLines(out, data []byte) ([]byte, error) {
	keep := w.tail
	end := data[max(0, len(data)-w.tail):]
	if i := max(bytes.LastIndexByte(end, '\n'), bytes.LastIndexByte(end, '\r')); i >= 0 {
		keep = len(end) - 1 - i
	}
	return w.push(out, data, keep)
}

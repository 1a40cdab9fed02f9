package catalog

import (
	"bytes"
	"encoding/base64"
	"encoding/binary"
	"maps"
	"path"
	"slices"
	"strings"
	"unicode/utf16"

	"github.com/sandbox/sandbox/provider"
)

const maxFindings = 1000

// A Finding is a secret's value in one file.
type Finding struct {
	// Path may hold the value itself.
	Path, Secret string
	Count        int
}

// A Scanner looks for values in trees: as they are, in base64 and in UTF-16.
type Scanner struct {
	// Findings holds the first thousand.
	Findings []Finding
	forms    []form
	longest  int
}

type form struct {
	secret string
	text   []byte
	// wraps says that line breaks may come anywhere in it, as in base64.
	wraps bool
	// prints, if set, takes the place of text, which is not known.
	prints *printSet
}

func (f form) size() int {
	if f.prints != nil {
		return f.prints.size
	}
	return len(f.text)
}

func (f form) countIn(data []byte) int {
	if f.prints != nil {
		return len(f.prints.find(data))
	}
	return bytes.Count(data, f.text)
}

// NewScanner takes the values of each secret, by its name.
func NewScanner(secrets map[string][]string) *Scanner {
	s := new(Scanner)
	for _, name := range slices.Sorted(maps.Keys(secrets)) {
		for _, value := range secrets[name] {
			for _, f := range formsOf(name, value) {
				s.forms, s.longest = append(s.forms, f), max(s.longest, len(f.text))
			}
		}
	}
	return s
}

func formsOf(name, value string) []form {
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(value))) // numbers have a fixed size
	forms := []form{{secret: name, text: []byte(value)}, {secret: name, text: wide}}
	// Base64 depends on where the value starts in a group of three. Only whole groups are sure.
	for skip := range min(3, len(value)) {
		whole := value[skip:]
		encoded := base64.StdEncoding.AppendEncode(nil, []byte(whole[:len(whole)/3*3]))
		forms = append(forms, form{secret: name, text: encoded, wraps: true})
	}
	return slices.DeleteFunc(forms, func(f form) bool { return len(f.text) < min(8, max(1, len(value))) })
}

// Over returns a writer for the tree at dir. It passes all on to w, which may be
// nil, until anything has been found.
func (s *Scanner) Over(dir string, w provider.TreeWriter) provider.TreeWriter {
	if len(s.forms) == 0 && w != nil {
		return w
	}
	return &scanning{Scanner: s, dir: dir, to: w}
}

type scanning struct {
	*Scanner
	dir, file string
	to        provider.TreeWriter
	// These end the file so far, with and without its line breaks, in case a value spans two writes.
	tail, unwrappedTail []byte
	unwrapped           []byte
}

func (s *scanning) passes() bool { return s.to != nil && len(s.Findings) == 0 }

func (s *scanning) note(secret string, count int) {
	if count == 0 {
		return
	}
	where := path.Join(s.dir, s.file)
	for i := len(s.Findings) - 1; i >= 0 && s.Findings[i].Path == where; i-- {
		if s.Findings[i].Secret == secret {
			s.Findings[i].Count += count
			return
		}
	}
	if len(s.Findings) < maxFindings {
		s.Findings = append(s.Findings, Finding{where, secret, count})
	}
}

func (s *scanning) Entry(e provider.Entry) error {
	s.file, s.tail, s.unwrappedTail = e.Path, s.tail[:0], s.unwrappedTail[:0]
	texts := [][]byte{[]byte(e.Path), []byte(e.Target)}
	for name, value := range e.Xattrs {
		texts = append(texts, []byte(name), value)
	}
	for _, f := range s.forms {
		for _, text := range texts {
			s.note(f.secret, f.countIn(text))
		}
	}
	if e.SameAs != "" {
		first := path.Join(s.dir, e.SameAs)
		if i := slices.IndexFunc(s.Findings, func(f Finding) bool { return f.Path == first }); i >= 0 {
			s.note(s.Findings[i].Secret, s.Findings[i].Count)
		}
	}
	if !s.passes() {
		return nil
	}
	return s.to.Entry(e)
}

// search looks for one kind of form, and returns the new tail.
func (s *scanning) search(tail, p []byte, wraps bool) []byte {
	seam := len(tail)
	tail = append(tail, p[:min(len(p), s.longest)]...)
	for _, f := range s.forms {
		if f.wraps == wraps {
			across := tail[max(0, seam-f.size()+1):min(len(tail), seam+f.size()-1)]
			s.note(f.secret, f.countIn(across)+f.countIn(p))
		}
	}
	last := tail
	if len(p) > s.longest {
		last = p
	}
	return append(tail[:0], last[max(0, len(last)-s.longest):]...)
}

func (s *scanning) Data(p []byte) error {
	s.unwrapped = s.unwrapped[:0]
	for line := range bytes.Lines(p) {
		s.unwrapped = append(s.unwrapped, bytes.TrimRight(line, "\r\n")...)
	}
	s.tail, s.unwrappedTail = s.search(s.tail, p, false), s.search(s.unwrappedTail, s.unwrapped, true)
	if !s.passes() {
		return nil
	}
	return s.to.Data(p)
}

func (s *scanning) Hole(size int64) error {
	if s.tail, s.unwrappedTail = s.tail[:0], s.unwrappedTail[:0]; !s.passes() {
		return nil
	}
	return s.to.Hole(size)
}

// Mask hides the values in a text.
func (s *Scanner) Mask(text string) string {
	for _, f := range s.forms {
		if f.prints == nil {
			text = strings.ReplaceAll(text, string(f.text), "***")
			continue
		}
		for _, start := range slices.Backward(f.prints.find([]byte(text))) {
			text = text[:start] + "***" + text[start+f.size():]
		}
	}
	return text
}

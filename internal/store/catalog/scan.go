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
	// Path may contain the secret's value, so mask it before showing it.
	Path, Secret string
	Count        int
}

// A Scanner looks for the values of secrets in trees: as they are, in base64 and in UTF-16.
type Scanner struct {
	// Findings holds the first maxFindings findings.
	Findings []Finding
	forms    []form
	// longest is the size of the longest form.
	longest int
}

// A form is one encoding of one value of a secret.
type form struct {
	secret string
	text   []byte
	// wraps says that line breaks may come anywhere in the text, as in base64.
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

// countIn counts the occurrences of f in data.
func (f form) countIn(data []byte) int {
	if f.prints != nil {
		return len(f.prints.find(data))
	}
	return bytes.Count(data, f.text)
}

// NewScanner returns a Scanner for secrets, which has each secret's values by its name.
func NewScanner(secrets map[string][]string) *Scanner {
	s := new(Scanner)
	for _, name := range slices.Sorted(maps.Keys(secrets)) {
		for _, value := range secrets[name] {
			for _, f := range formsOf(name, value) {
				s.forms = append(s.forms, f)
				s.longest = max(s.longest, len(f.text))
			}
		}
	}
	return s
}

// formsOf returns the forms of one value of the secret name, without those so short that they would match by chance.
func formsOf(name, value string) []form {
	wide, _ := binary.Append(nil, binary.LittleEndian, utf16.Encode([]rune(value))) // numbers have a fixed size
	forms := []form{{secret: name, text: []byte(value)}, {secret: name, text: wide}}
	// Base64 depends on where the value starts in a group of three bytes. Only whole groups have a known encoding.
	for skip := range min(3, len(value)) {
		whole := value[skip:]
		encoded := base64.StdEncoding.AppendEncode(nil, []byte(whole[:len(whole)/3*3]))
		forms = append(forms, form{secret: name, text: encoded, wraps: true})
	}
	return slices.DeleteFunc(forms, func(f form) bool { return len(f.text) < min(8, max(1, len(value))) })
}

// Over returns a writer that scans the tree at dir. The writer passes everything on to w, which may be
// nil, until the first finding.
func (s *Scanner) Over(dir string, w provider.TreeWriter) provider.TreeWriter {
	if len(s.forms) == 0 && w != nil {
		return w
	}
	return &scanWriter{Scanner: s, dir: dir, to: w}
}

// A scanWriter is the [provider.TreeWriter] that [Scanner.Over] returns.
type scanWriter struct {
	*Scanner
	dir, file string
	to        provider.TreeWriter
	// tail and unwrappedTail are the last bytes of the file so far, with and without line breaks, in case a value
	// spans two writes.
	tail, unwrappedTail []byte
	// unwrapped is a buffer for the current write without its line breaks.
	unwrapped []byte
}

// passes reports whether writes are still passed on.
func (s *scanWriter) passes() bool { return s.to != nil && len(s.Findings) == 0 }

// clearTails forgets the file's last bytes, where no value can continue from them.
func (s *scanWriter) clearTails() {
	s.tail = s.tail[:0]
	s.unwrappedTail = s.unwrappedTail[:0]
}

// note adds count occurrences of secret in the current file to the findings.
func (s *scanWriter) note(secret string, count int) {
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

// Entry scans the path, link target and attributes of e. A hard link gets the finding of the file that it links to.
func (s *scanWriter) Entry(e provider.Entry) error {
	s.file = e.Path
	s.clearTails()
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

// search looks for the forms that wrap, or those that do not, in p and across the seam between tail and p.
// It returns the new tail.
func (s *scanWriter) search(tail, p []byte, wraps bool) []byte {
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

// Data scans the next bytes of the current file.
func (s *scanWriter) Data(p []byte) error {
	s.unwrapped = s.unwrapped[:0]
	for line := range bytes.Lines(p) {
		s.unwrapped = append(s.unwrapped, bytes.TrimRight(line, "\r\n")...)
	}
	s.tail = s.search(s.tail, p, false)
	s.unwrappedTail = s.search(s.unwrappedTail, s.unwrapped, true)
	if !s.passes() {
		return nil
	}
	return s.to.Data(p)
}

// Hole implements [provider.TreeWriter].
func (s *scanWriter) Hole(size int64) error {
	s.clearTails()
	if !s.passes() {
		return nil
	}
	return s.to.Hole(size)
}

// Mask returns text with each form of each value replaced by asterisks.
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

package audit

import (
	"encoding/base64"
	"fmt"
	"net/url"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/sandbox/sandbox/internal/text/redact"
)

// These limits are the bytes that a record keeps of one text, and of all its lists together.
const (
	maxText        = 4 << 10
	maxLists       = 64 << 10
	maxPolicyLists = 1 << 20
)

const (
	// mask takes the place of a hidden value.
	mask = "[secret]"
	// maxHidden bounds the values that a log remembers. The value that was hidden longest ago is forgotten first.
	maxHidden = 1024
)

// hidden holds the values that no record may contain, oldest first. Each value is a list of its encoded forms, which
// starts with the value itself. A hidden is never changed, only replaced.
type hidden [][]string

// with returns h with value as its newest value.
func (h hidden) with(value string) hidden {
	if value == "" {
		return h
	}
	if i := slices.IndexFunc(h, func(forms []string) bool { return forms[0] == value }); i >= 0 {
		return slices.Concat(h[:i], h[i+1:], h[i:i+1])
	}
	forms := []string{value}
	add := func(form string) {
		if len(form) >= 8 && !slices.Contains(forms, form) {
			forms = append(forms, form)
		}
	}
	add(strings.ToLower(value)) // as in a host's name
	add(url.QueryEscape(value))
	add(url.PathEscape(value))
	for skip := range min(3, len(value)) { // base64 depends on where a group of three starts
		groups := []byte(value[skip:][:(len(value)-skip)/3*3])
		add(base64.StdEncoding.EncodeToString(groups))
		add(base64.URLEncoding.EncodeToString(groups))
	}
	return slices.Concat(h[max(0, len(h)-maxHidden+1):], hidden{forms})
}

// find returns each span of text that is a form of one of the values.
func (h hidden) find(text string) (spans []redact.Span) {
	for _, forms := range h {
		for _, form := range forms {
			for from := 0; ; {
				at := strings.Index(text[from:], form)
				if at < 0 {
					break
				}
				spans = append(spans, redact.Span{Start: from + at, End: from + at + len(form)})
				from += at + len(form)
			}
		}
	}
	return spans
}

// maskSpans replaces the spans of text with mask. Spans that touch or overlap become one mask.
func maskSpans(text string, spans []redact.Span) string {
	if len(spans) == 0 {
		return text
	}
	slices.SortFunc(spans, func(a, b redact.Span) int { return a.Start - b.Start })
	var out strings.Builder
	done := 0
	for i, span := range spans {
		if i == 0 || span.Start > done {
			out.WriteString(text[done:span.Start])
			out.WriteString(mask)
		}
		done = max(done, span.End)
	}
	return out.String() + text[done:]
}

// escapeBytes writes each byte of text that is not UTF-8 as U+FFFD and two hexadecimal digits. JSON encoding alone
// would lose those bytes.
func escapeBytes(text string) string {
	if !strings.ContainsRune(text, utf8.RuneError) { // this search also finds bytes that are not UTF-8
		return text
	}
	var out strings.Builder
	for text != "" {
		r, size := utf8.DecodeRuneInString(text)
		if r == utf8.RuneError {
			size = 1
			fmt.Fprintf(&out, "%c%02x", r, text[0])
		} else {
			out.WriteRune(r)
		}
		text = text[size:]
	}
	return out.String()
}

// A cleaner masks, clips and escapes the texts in a record. It finds the fields by reflection, so that a new field
// cannot be forgotten.
type cleaner struct {
	masks
	// isAllowed says that the record is of an action that went ahead.
	isAllowed bool
	// room is the bytes that the lists may still take, and clipped counts the bytes that were cut.
	room, clipped int
}

// clean returns r as it may be written to the log.
func (m masks) clean(r Record) Record {
	c := cleaner{masks: m, isAllowed: r.Verdict == Allowed, room: maxLists}
	if r.Kind == Policy {
		c.room = maxPolicyLists
	}
	original := r
	c.visit("", reflect.ValueOf(&r).Elem())
	// These fields must survive, even if a secret's value is a word such as "command".
	r.Kind = original.Kind
	r.Verdict = original.Verdict
	r.Run.Parent = original.Run.Parent
	r.Clipped = c.clipped
	return r
}

// visit cleans v in place, which is the value of the named struct field.
func (c *cleaner) visit(field string, v reflect.Value) {
	switch {
	case !v.CanSet() || v.IsZero():
	case v.Kind() == reflect.String:
		v.SetString(c.text(field, "", v.String(), maxText))
	case v.Kind() == reflect.Struct:
		for inner, value := range v.Fields() {
			c.visit(inner.Name, value)
		}
	default:
		if list, ok := reflect.TypeAssert[[]string](v); ok {
			v.Set(reflect.ValueOf(c.list(field, list)))
		}
	}
}

// text cleans one text of a field, and clips it to limit bytes. In a list, previous is the text before.
func (c *cleaner) text(field, previous, text string, limit int) string {
	text = maskSpans(text, append(c.secrets.find(text), c.guess(field, previous, text)...))
	if len(text) > limit {
		c.clipped += len(text) - limit
		text = text[:limit]
	}
	return escapeBytes(text)
}

// list cleans the texts of a field, and drops those for which there is no room.
func (c *cleaner) list(field string, texts []string) (kept []string) {
	previous := ""
	for _, text := range texts {
		if c.room <= 0 {
			c.clipped += len(text) + 1
			continue
		}
		cleaned := c.text(field, previous, text, c.room)
		kept = append(kept, cleaned)
		c.room -= len(cleaned) + 1
		previous = text
	}
	return kept
}

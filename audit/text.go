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

// The bytes that a record keeps of one text, and of all its lists together.
const (
	maxText        = 4 << 10
	maxLists       = 64 << 10
	maxPolicyLists = 1 << 20
)

const (
	mask = "[secret]"
	// maxHidden bounds the values that a log remembers. The one that was hidden longest ago is forgotten first.
	maxHidden = 1024
)

// hidden holds the forms of each value that no record may have. It never changes.
type hidden [][]string

func (h hidden) with(value string) hidden {
	switch i := slices.IndexFunc(h, func(forms []string) bool { return forms[0] == value }); {
	case value == "":
		return h
	case i >= 0:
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

// find returns each place in text that has a form of one of the values.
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

// cover masks the spans all at once, since one may lie in another.
func cover(text string, spans []redact.Span) string {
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

// escapeBytes loses nothing of a text that is not UTF-8, as JSON would.
func escapeBytes(text string) string {
	if !strings.ContainsRune(text, utf8.RuneError) { // which also finds what is not UTF-8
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

// A cleaner makes a record fit for the log. It visits every field, so none can be forgotten.
type cleaner struct {
	masks
	// isAllowed says that the record is of an action that went ahead.
	isAllowed bool
	// room is what the lists may still take.
	room, clipped int
}

func (m masks) clean(r Record) Record {
	c := cleaner{masks: m, isAllowed: r.Verdict == Allowed, room: maxLists}
	if r.Kind == Policy {
		c.room = maxPolicyLists
	}
	kind, verdict, parent := r.Kind, r.Verdict, r.Run.Parent
	c.visit("", reflect.ValueOf(&r).Elem())
	r.Kind, r.Verdict, r.Run.Parent, r.Clipped = kind, verdict, parent, c.clipped // a secret could be "command"
	return r
}

// visit cleans v, which is the struct field of that name.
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

// text cleans one text of a field. In a list, previous is the one before it.
func (c *cleaner) text(field, previous, text string, most int) string {
	text = cover(text, append(c.secrets.find(text), c.guess(field, previous, text)...))
	if len(text) > most {
		text, c.clipped = text[:most], c.clipped+len(text)-most
	}
	return escapeBytes(text)
}

func (c *cleaner) list(field string, texts []string) (kept []string) {
	previous := ""
	for _, text := range texts {
		if c.room <= 0 {
			c.clipped += len(text) + 1
			continue
		}
		cleaned := c.text(field, previous, text, c.room)
		kept, c.room, previous = append(kept, cleaned), c.room-len(cleaned)-1, text
	}
	return kept
}
